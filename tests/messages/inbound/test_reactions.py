"""Reactions and the working reaction, on virtual time."""

import asyncio

import pytest

from sendledger import Failure, InvalidConfig, InvalidMessage, Messages
from sendledger.adapters.qa.platform import PostedMessage
from sendledger.adapters.qa.updates import ReactionChange
from sendledger.replay.outbound import batch_planner, reaction_planner
from sendledger.testkit import crash_test
from tests.messages.inbound.bots import NOTICE, answer, fail, hang, ignore
from tests.support.engines import create_qa, create_rejection
from tests.support.processes import KILLED, kill_current_process, run_worker
from tests.support.wait import wait_until


def handle_with(handler):
    return lambda messages: messages.on_message(handler)


def list_methods(sandbox):
    return [method for method, _ in sandbox.platform.calls if method not in ("poll", "typing", "probe")]


def post(sandbox, text="Hello"):
    result = sandbox.run(lambda messages: messages.send("qa:ada", text))
    return result, sandbox.platform.shown()[-1]


def test_rerun_repeats_no_reaction_and_keeps_reply_indexes(sandbox):
    replies = []

    async def handle(inbound):
        if inbound.attempt == 2:
            await inbound.add_reaction("🔥")
        await inbound.add_reaction("👀")
        await inbound.reply("Done")
        await inbound.remove_reaction("👀")
        await inbound.add_reaction("👀")
        replies.append([reply.text for reply in await inbound.replies()])
        assert inbound.attempt == 2

    sandbox.start(handle_with(handle))
    update = sandbox.say("ada", "hi")
    assert list_methods(sandbox) == ["add_reaction", "send", "remove_reaction", "add_reaction", "add_reaction"]
    assert sandbox.platform.list_reactions(update) == ["👀", "🔥"]
    assert replies == [["Done"], ["Done"]]
    transcript = sandbox.run(lambda messages: messages.state.transcript("qa:ada"))
    assert [message.body.text for message in transcript] == ["hi", "Done"]


def test_channel_without_reactions_suppresses_them(sandbox):
    results = []

    async def handle(inbound):
        results.append(await inbound.add_reaction("👍"))

    sandbox.start(handle_with(handle), reactions=False, working_reaction="👀")
    sandbox.say("ada", "hi")
    sent, _ = post(sandbox)
    results.append(sandbox.run(lambda messages: messages.remove_reaction(sent, "👍")))
    assert [result.status for result in results] == ["suppressed", "suppressed"]
    assert list_methods(sandbox) == ["send"]


def test_rejected_reaction_is_a_result_and_posts_no_fallback(sandbox):
    async def handle(inbound):
        await inbound.reply((await inbound.add_reaction("🦆")).status)

    sandbox.start(handle_with(handle))
    sandbox.platform.fail(create_rejection("invalid_payload"), method="add_reaction")
    sandbox.say("ada", "hi")
    assert sandbox.platform.texts() == ["failed"]


def test_removal_cancels_a_failed_addition_and_makes_no_call(sandbox):
    sandbox.start()
    sent, _ = post(sandbox)
    sandbox.platform.fail(create_rejection("permission"), method="add_reaction")
    added = sandbox.run(lambda messages: messages.add_reaction(sent, "👍"))
    assert sandbox.run(lambda messages: messages.remove_reaction(sent, "👍")).status == "suppressed"
    assert sandbox.run(lambda messages: messages.state.get(added)).status == "cancelled"


@pytest.mark.parametrize("is_retried_during_planning", [False, True])
def test_retried_addition_does_not_undo_a_later_removal(sandbox, monkeypatch, is_retried_during_planning):
    sandbox.start()
    result, shown = post(sandbox)
    sandbox.platform.fail(create_rejection("permission"), method="add_reaction", skip=1)
    sandbox.run(lambda messages: messages.add_reaction(result, "👍"))
    addition = sandbox.run(lambda messages: messages.add_reaction(result, "👀"))
    name = "cancel_message" if is_retried_during_planning else "plan_reaction"
    module = reaction_planner if is_retried_during_planning else batch_planner
    original = getattr(module, name)

    async def retry_first(*arguments):
        monkeypatch.setattr(module, name, original)
        await sandbox.messages.state.retry(addition.id)
        return await original(*arguments)

    monkeypatch.setattr(module, name, retry_first)
    sandbox.run(lambda messages: messages.remove_reaction(result, "👀"))
    sandbox.settle()

    assert sandbox.platform.list_reactions(shown) == ["👍"]
    assert sandbox.run(lambda messages: messages.state.get(addition.id)).status == "cancelled"


def test_every_form_of_reference_reaches_the_message(sandbox):
    sandbox.start(handle_with(ignore))
    update = sandbox.say("ada", "hi")
    sent = sandbox.run(lambda messages: messages.send("qa:ada", "Hello", key="greeting"))

    async def react(messages):
        [event] = await messages.state.list(direction="inbound")
        edit = await messages.edit(sent, "Hello again")
        for message, emoji in zip(
            (sent, sent.receipt, sent.id, "greeting", edit, event.id), "🍎🍐🍊🍋🍌🍉", strict=True
        ):
            await messages.add_reaction(message, emoji)
        await messages.add_reaction("qa:ada", "🍇", platform_id=update.message)
        await messages.edit(sent, "Goodbye")

    sandbox.run(react)
    [posted] = sandbox.platform.shown()
    assert (posted.text, sandbox.platform.list_reactions(posted)) == ("Goodbye", list("🍎🍐🍊🍋🍌"))
    assert sandbox.platform.list_reactions(update) == ["🍉", "🍇"]


def test_reaction_waits_for_its_queued_message(sandbox):
    sandbox.start()
    sandbox.platform.fail(create_rejection("transient"), times=4)

    async def react(messages):
        queued = await messages.enqueue("qa:ada", "Hello")
        await messages.add_reaction(queued, "👀", timeout=0)
        await messages.remove_reaction(queued, "👀", timeout=0)
        await messages.add_reaction(queued, "👍", timeout=0)

    sandbox.run(react)
    sandbox.settle()
    assert sandbox.platform.list_reactions(sandbox.platform.shown()[0]) == ["👍"]


def test_reaction_to_a_failed_message_fails(sandbox):
    sandbox.start()
    sandbox.platform.fail(create_rejection("permission"))
    failed = sandbox.run(lambda messages: messages.send("qa:ada", "Hello"))
    result = sandbox.run(lambda messages: messages.add_reaction(failed, "👍"))
    assert (result.status, result.failure.kind) == ("failed", "not_found")


@pytest.mark.parametrize("by_platform_id", [False, True])
def test_removal_waits_until_an_unconfirmed_addition_cannot_arrive(sandbox, by_platform_id):
    sandbox.start(timeout=10, settle=5)
    sent, posted = post(sandbox)
    sandbox.platform.lose_answer(method="add_reaction")
    started_at = sandbox.now
    assert sandbox.run(lambda messages: messages.add_reaction(sent, "👀")).status == "sent"
    message, platform_id = ("qa:ada", posted.id) if by_platform_id else (sent, None)
    sandbox.run(lambda messages: messages.remove_reaction(message, "👀", platform_id=platform_id))
    assert sandbox.now - started_at >= 15
    assert sandbox.platform.list_reactions(posted) == []


def test_unknown_outcome_is_never_held(sandbox):
    sandbox.start(max_attempts=2)
    sent, _ = post(sandbox)
    sandbox.platform.fail(Failure("unknown", "no response"), method="add_reaction", times=5)
    result = sandbox.run(lambda messages: messages.add_reaction(sent, "👍"))
    assert sandbox.run(lambda messages: messages.state.get(result)).status == "cancelled"
    assert list_methods(sandbox) == ["send", "add_reaction", "add_reaction"]


def test_throttled_reaction_delays_no_reply(sandbox):
    sandbox.start(handle_with(answer), working_reaction="👀")
    failure = create_rejection("rate_limit", retry_after=60, is_method_scoped=True)
    sandbox.platform.fail(failure, method="add_reaction")
    sandbox.platform.say("ada", "one")
    sandbox.platform.say("ada", "two")
    sandbox.advance(5)
    assert sandbox.platform.texts() == ["re: one", "re: two"]


def test_reaction_runs_no_hook(sandbox):
    texts = []

    def setup(messages):
        messages.before_send(lambda message: texts.append(message.body.text))
        messages.after_commit(lambda message, result: texts.append(message.body.text))

    sandbox.start(setup)
    sent, _ = post(sandbox)
    assert sandbox.run(lambda messages: messages.add_reaction(sent, "👍")).status == "sent"
    sandbox.settle()
    assert texts == ["Hello", "Hello"]


def test_invalid_arguments_are_rejected(sandbox):
    sandbox.start()
    sent, _ = post(sandbox)
    for emoji in ("", " ", "👍 👀", None):
        with pytest.raises(InvalidMessage, match="emoji"):
            sandbox.run(lambda messages, emoji=emoji: messages.add_reaction(sent, emoji))
    with pytest.raises(InvalidMessage, match="must be an address"):
        sandbox.run(lambda messages: messages.add_reaction(sent, "👍", platform_id="1"))
    reaction = sandbox.run(lambda messages: messages.add_reaction(sent, "👍"))
    with pytest.raises(InvalidMessage, match="is a reaction"):
        sandbox.run(lambda messages: messages.delete(reaction))
    with pytest.raises(InvalidConfig, match="working_reaction"):
        create_qa(working_reaction="")


def test_working_reaction_is_shown_until_the_turn_is_cancelled(sandbox):
    def setup(messages):
        messages.on_message(hang)

        @messages.on_command("stop", bypass_queue=True)
        async def stop(inbound):
            await inbound.cancel_running()

    sandbox.start(setup, working_reaction="👀")
    update = sandbox.platform.say("ada", "hi")
    sandbox.advance(2)
    assert sandbox.platform.list_reactions(update) == ["👀"]
    sandbox.crash()
    sandbox.advance(5)
    assert sandbox.platform.list_reactions(update) == ["👀"]
    sandbox.say("ada", "/stop")
    assert sandbox.platform.list_reactions(update) == []


@pytest.mark.parametrize("handler", [fail, hang])
def test_dead_letter_has_no_working_reaction(sandbox, handler):
    sandbox.start(handle_with(handler), working_reaction="👀", handler_attempts=2, handler_timeout=5)
    update = sandbox.say("ada", "hi")
    assert list_methods(sandbox).count("add_reaction") == 2
    assert (sandbox.platform.texts(), sandbox.platform.list_reactions(update)) == ([NOTICE], [])


def test_dismissed_turn_has_no_working_reaction(sandbox):
    sandbox.start(handle_with(ask), working_reaction="👀")
    update = sandbox.say("ada", "hi")
    [event] = sandbox.run(lambda messages: messages.state.list(direction="inbound"))
    sandbox.run(lambda messages: messages.state.cancel(event.id))
    sandbox.settle()
    assert "add_reaction" in list_methods(sandbox)
    assert sandbox.platform.list_reactions(update) == []


def test_crash_at_any_boundary_leaves_only_the_handlers_reaction():
    async def handle(inbound):
        await asyncio.sleep(1)
        await inbound.add_reaction("👍")

    def run_scenario(sandbox):
        update = sandbox.say("ada", "hi")
        assert sandbox.platform.list_reactions(update) == ["👍"]

    boundaries = crash_test(handle_with(handle), run_scenario, working_reaction="👀", timeout=2, settle=1)
    assert "after the platform's remove_reaction in 'ada'" in boundaries


def test_reactions_take_no_tokens_from_the_chat_rate(sandbox):
    sandbox.start(handle_with(answer), working_reaction="👀", chat_rate=0.1)
    for text in ("one", "two", "three"):
        update = sandbox.platform.say("ada", text)
        sandbox.advance(1)
        assert sandbox.platform.texts()[-1:] == [f"re: {text}"]
        assert sandbox.platform.list_reactions(update) == []
        sandbox.advance(10)


def test_reactions_use_the_chat_rate_where_they_are_messages(sandbox):
    sandbox.start(chat_rate=0.1, reactions_are_messages=True)
    sent, _ = post(sandbox)
    started_at = sandbox.now
    sandbox.run(lambda messages: messages.add_reaction(sent, "👍"))
    assert sandbox.now - started_at >= 9


@pytest.mark.parametrize("scope", ["is_chat_scoped", "is_scope_uncertain"])
def test_cooldown_of_a_reaction_delays_only_the_reactions_in_its_chat(sandbox, scope):
    sandbox.start(handle_with(hang), working_reaction="👀")
    sandbox.platform.fail(create_rejection("rate_limit", retry_after=60, **{scope: True}), method="add_reaction")
    first = sandbox.platform.say("ada", "hi")
    sandbox.advance(2)
    other = sandbox.platform.say("bob", "hi")
    assert sandbox.run(lambda messages: messages.send("qa:ada", "Hello", timeout=2)).status == "sent"
    sandbox.advance(2)
    assert [sandbox.platform.list_reactions(update) for update in (first, other)] == [[], ["👀"]]
    sandbox.advance(70)
    assert sandbox.platform.list_reactions(first) == ["👀"]


def test_throttled_reaction_delays_no_rerun(sandbox):
    async def handle(inbound):
        await (hang if inbound.attempt == 1 else answer)(inbound)

    sandbox.start(handle_with(handle), working_reaction="👀")
    failure = create_rejection("rate_limit", retry_after=600, is_method_scoped=True)
    sandbox.platform.fail(failure, method="add_reaction", times=5)
    sandbox.platform.say("ada", "hi")
    sandbox.advance(2)
    sandbox.crash()
    sandbox.advance(10)
    assert sandbox.platform.texts() == ["re: hi"]


def test_removal_from_a_deleted_message_succeeds(sandbox):
    sandbox.start(handle_with(answer), working_reaction="👀")
    sandbox.platform.fail(create_rejection("not_found"), method="remove_reaction")
    sandbox.say("ada", "hi")
    assert "remove_reaction" in list_methods(sandbox)
    assert sandbox.run(lambda messages: messages.state.list(status="failed")) == []


async def ask(inbound):
    await inbound.ask("Deploy?")


def test_working_reaction_of_a_waiting_handler_blocks_neither_idleness_nor_erasure(sandbox):
    sandbox.start(handle_with(ask), working_reaction="👀")
    sandbox.say("ada", "hi")
    sandbox.run(lambda messages: asyncio.wait_for(messages.until_idle(), 5))
    sandbox.run(lambda messages: messages.state.erase("qa:ada"))
    sandbox.settle()
    assert {row.status for row in sandbox.run(lambda messages: messages.state.list())} <= {"erased"}


def test_reactions_are_pruned(sandbox):
    sandbox.start(handle_with(answer), working_reaction="👀")
    sandbox.say("ada", "hi")
    sandbox.advance(100)
    assert sandbox.run(lambda messages: messages.state.prune(sandbox.now)) == 4


async def test_reaction_is_sent_directly_if_durability_is_disabled(tmp_path):
    qa = create_qa()
    async with Messages(f"sqlite:///{tmp_path}/ledger.db", {"qa": qa}, durability="disabled") as messages:
        sent = await messages.send("qa:ada", "Hello")
        result = await messages.add_reaction(sent, "👍")
        assert (result.status, result.durable) == ("sent", False)
        assert qa.platform.list_reactions(qa.platform.shown()[0]) == ["👍"]
        assert (await messages.remove_reaction(sent, "👍")).status == "sent"
        assert qa.platform.list_reactions(qa.platform.shown()[0]) == []
        assert await messages.state.list() == []


@pytest.mark.usefixtures("idle_clock")
async def test_restored_backup_removes_the_working_reaction(tmp_path):
    qa = create_qa(working_reaction="👀", grace=0, timeout=0.1, settle=0)
    messages = Messages(f"sqlite:///{tmp_path}/ledger.db", {"qa": qa})
    messages.on_message(hang)
    update = qa.platform.say("ada", "hi")
    async with messages:
        await wait_until(lambda: qa.platform.list_reactions(update) == ["👀"])
        await messages.state.backup(tmp_path / "backup.db")
        restored_qa = create_qa(grace=0, timeout=0.1, settle=0)
    update = restored_qa.platform.say("ada", "hi")
    restored_qa.platform.change_reaction(ReactionChange(update.message, "bot", "👀", is_added=True))
    async with Messages(f"sqlite:///{tmp_path}/backup.db", {"qa": restored_qa}):
        await wait_until(lambda: restored_qa.platform.list_reactions(update) == [])


async def run_until_killed(database, platform_path):
    qa = create_qa(platform_path, working_reaction="👀", handler_attempts=1, timeout=0.2, settle=0)
    messages = Messages(database, {"qa": qa})

    @messages.on_message
    async def handle(inbound):
        await wait_until(lambda: qa.platform.list_reactions(PostedMessage("ada", "", id=inbound.event.platform_id)))
        kill_current_process()

    await messages.run()


async def test_recovery_removes_the_working_reaction_of_a_killed_process(tmp_path):
    database, platform_path = f"sqlite:///{tmp_path}/ledger.db", tmp_path / "platform.jsonl"
    qa = create_qa(platform_path, timeout=0.2, settle=0)
    update = qa.platform.say("ada", "hi")
    assert await run_worker(run_until_killed, database, platform_path) == KILLED
    assert qa.platform.list_reactions(update) == ["👀"]
    # This process has no handler and no `working_reaction`, so only recovery can remove it.
    async with Messages(database, {"qa": qa}):
        await wait_until(lambda: qa.platform.list_reactions(update) == [])


def test_retried_removal_does_not_restore_an_emoji_that_was_removed_since(sandbox):
    sandbox.start()
    sent, posted = post(sandbox)
    for emoji in ("👍", "👀"):
        sandbox.run(lambda messages, emoji=emoji: messages.add_reaction(sent, emoji))
    sandbox.platform.fail(create_rejection("permission"), method="remove_reaction")
    removal = sandbox.run(lambda messages: messages.remove_reaction(sent, "👀"))
    sandbox.run(lambda messages: messages.remove_reaction(sent, "👍"))
    sandbox.run(lambda messages: messages.state.retry_all())
    sandbox.settle()
    assert "👍" not in sandbox.platform.list_reactions(posted)
    assert sandbox.run(lambda messages: messages.state.get(removal)).status == "cancelled"


def test_removal_does_not_restore_an_emoji_whose_removal_is_unconfirmed(sandbox):
    sandbox.start(max_attempts=2)
    sent, posted = post(sandbox)
    sandbox.run(lambda messages: messages.add_reaction(sent, "👀"))
    sandbox.platform.fail(Failure("unknown", "no response"), method="remove_reaction", times=2, after=True)
    sandbox.run(lambda messages: messages.remove_reaction(sent, "👀"))
    sandbox.run(lambda messages: messages.add_reaction(sent, "👍"))
    sandbox.run(lambda messages: messages.remove_reaction(sent, "👍"))
    sandbox.settle()
    assert sandbox.platform.list_reactions(posted) == []


async def test_tag_on_another_channel_does_not_hide_earlier_reactions(database_url, monkeypatch):
    monkeypatch.setattr(reaction_planner, "MAX_RELATED_REACTIONS", 2)
    async with Messages(database_url, {"qa": (channel := create_qa()), "other": create_qa()}) as messages:
        sent = await messages.send("qa:ada", "Hello")
        channel.platform.fail(create_rejection("permission"), method="add_reaction")
        addition = await messages.add_reaction(sent, "👀")
        await messages.send("other:bob", "Hi", tags=(await messages.state.get(addition)).intent.tags)
        assert (await messages.remove_reaction(sent, "👀")).status == "suppressed"
