"""Maintenance and monitoring of a ledger that has steps, questions and waiting events."""

import time

import pytest

from sendledger import NOT_RUN, Messages
from sendledger.adapters.qa import QAPlatform
from tests.messages.admin.test_residue import ADDRESS, CHAT_ID, TEXT, find_residue  # noqa: F401
from tests.messages.inbound.bots import Bot
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


async def ask_for_name(inbound):
    await inbound.reply(f"Hello, {await inbound.ask_text('Name?')}")


async def wait_for_inbound(bot, status):
    return await bot.state.inbound((await wait_until(lambda: bot.state.list(status=status)))[0].id)


@pytest.mark.parametrize("is_waiting", [False, True])
async def test_erase_removes_step_results_and_answers(database_url, find_residue, is_waiting):  # noqa: F811
    async def handler(inbound):
        await inbound.run_step("load", lambda: TEXT, idempotent=True)
        await inbound.ask_text("Name?")
        if is_waiting:
            await inbound.ask("Sure?")

    async with Bot(database_url, handler) as bot:
        bot.platform.say(CHAT_ID, "hello")
        await wait_for_inbound(bot, "waiting")
        bot.platform.say(CHAT_ID, TEXT)
        await bot.wait_until_finished(2)
        assert find_residue() == [CHAT_ID, TEXT]
        await bot.state.erase(ADDRESS)
        assert find_residue() == []
    assert find_residue() == []
    assert (await bot.state.verify()).ok


@pytest.mark.parametrize(("asker", "approver", "erased_count"), [(CHAT_ID, "bob", 5), ("bob", CHAT_ID, 4)])
async def test_erase_follows_a_question_in_another_chat(database_url, find_residue, asker, approver, erased_count):  # noqa: F811
    async def handler(inbound):
        await inbound.ask_choice(f"Refund {CHAT_ID}?", [TEXT, "No"], to=f"qa:{approver}")
        await inbound.reply("Done")

    async with Bot(database_url, handler) as bot:
        unrelated = await bot.send("qa:bob", "unrelated")
        bot.platform.say(asker, "hello")
        await wait_for_inbound(bot, "waiting")
        bot.platform.press(bot.platform.shown(approver)[-1], TEXT)
        await bot.wait_until_finished(2)
        assert find_residue() == [CHAT_ID, TEXT]
        assert await bot.state.erase(ADDRESS, dry_run=True) == await bot.state.erase(ADDRESS) == erased_count
    assert find_residue() == []
    assert (await bot.state.get(unrelated)).status == "sent"
    assert (await bot.state.verify()).ok


@pytest.mark.parametrize("operation", ["rebuild", "prune", "copy"])
async def test_waiting_event_accepts_its_answer_after_maintenance(database_url, tmp_path, operation):
    async with Bot(database_url, ask_for_name) as bot:
        bot.platform.say("ann", "hello")
        await wait_for_inbound(bot, "waiting")
    if operation == "rebuild":
        await bot.state.rebuild()
    elif operation == "prune":
        assert await bot.state.prune(time.time() + 60, include=["dead_letter"]) == 0
    else:
        source_url, database_url = database_url, f"sqlite:///{tmp_path}/copy.db"
        await Messages(database_url).state.copy_from(source_url)

    async with Bot(database_url, ask_for_name, platform=bot.platform) as restarted:
        assert (await restarted.state.verify()).ok
        bot.platform.say("ann", "Ann")
        await restarted.wait_until_finished(2)
    assert bot.platform.texts() == ["Name?", "Hello, Ann"]
    assert await restarted.state.prune(time.time() + 60) == 4
    assert (await restarted.state.verify()).ok


async def test_waiting_event_is_not_a_backlog(database_url):
    async with Bot(database_url, ask_for_name) as bot:
        bot.platform.say("ann", "hello")
        await bot.wait_until_finished(1)
    health = (await bot.state.get_health(["qa"]))["qa"]
    assert (health.problems, health.waiting, health.oldest_wait_seconds) == ({}, 0, 0)
    assert {status: count for status, count in (await bot.state.counts()).items() if count} == {"sent": 1, "waiting": 1}
    assert (await bot.state.stats()).total.outcomes["sent"] == 1


async def test_cancel_ends_a_waiting_event_and_removes_its_buttons(database_url):
    async def handler(inbound):
        await inbound.reply(f"Approved: {await inbound.ask('Deploy?')}")

    async with Bot(database_url, handler) as bot:
        bot.platform.say("ann", "hello")
        waiting = await wait_for_inbound(bot, "waiting")
        [question] = bot.platform.shown()
        assert question.buttons
    await Messages(database_url).state.cancel(waiting.id, by="eve")
    bot.platform.press(question, "Yes")

    async with Bot(database_url, handler, platform=bot.platform) as restarted:
        assert await restarted.wait_for_outcomes(2) == ["dismissed", "stray_answer"]
    assert [(message.text, message.buttons) for message in bot.platform.shown()] == [("Deploy?", ())]
    assert [step.by for step in (await bot.state.timeline(waiting.id)).steps if step.by] == ["eve", "eve"]


@pytest.mark.parametrize("is_in_backup", [True, False])
@pytest.mark.parametrize("decision", ["operator", "found", "not_run"])
@pytest.mark.usefixtures("idle_clock")
async def test_step_that_a_backup_lacks_has_an_unknown_outcome(database_url, tmp_path, decision, is_in_backup):
    refunds, lookups, backup_path = [], [], tmp_path / "backup.db"
    reconcile = {"operator": None, "found": lambda _: "r1", "not_run": lambda _, idempotency_key: NOT_RUN}[decision]

    async def handler(inbound):
        await inbound.run_step("look up", lookups.append, inbound.text, idempotent=True)
        await inbound.run_step(
            "refund", refunds.append, inbound.text, idempotent=False, timeout=0.5, reconcile=reconcile
        )

    async with Bot(database_url, handler) as bot:
        if not is_in_backup:
            await bot.state.backup(backup_path)
        update = QAPlatform().say("ann", "old")
        async with bot.receive_context("qa", update.raw) as context:
            await context.record()
            if is_in_backup:
                await bot.state.backup(backup_path)
        await bot.wait_until_finished(1)
    assert refunds == ["old"]

    async with Bot(f"sqlite:///{backup_path}", handler, platform=bot.platform, timeout=0.3, settle=0.01) as restored:
        await restored.receive("qa", update.raw)
        [event] = await restored.wait_until_finished(1)
        assert lookups == ["old", "old"]
        assert refunds == ["old"] * (2 if decision == "not_run" else 1)
        assert event.held_step == ("refund" if decision == "operator" else None)
        if decision == "operator":
            await restored.state.resolve_step(event.id, completed=False)
            assert await restored.wait_for_outcomes(1) == ["handled"]
            assert refunds == ["old", "old"]
        bot.platform.say("bob", "new")
        assert await restored.wait_for_outcomes(2) == ["handled", "handled"]
        assert refunds[-1] == "new"
