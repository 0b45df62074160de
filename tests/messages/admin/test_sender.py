"""`erase` and `export` with `sender`. Every value of the person contains `MARKER`, and no value of anyone else does."""

import asyncio
import csv
import io
import itertools
import json
import tracemalloc

import pytest

from sendledger import InvalidInput, Messages, Reply, StoreUnavailable
from sendledger.adapters import Incoming, Sender, Target
from sendledger.domain.content import Body
from sendledger.messages.admin import erasure, sender_selection
from sendledger.store.maintenance import log_scan, stream_erasure
from tests.messages.admin.test_residue import CHAT_ID, TEXT
from tests.messages.inbound.bots import Bot, answer, ignore
from tests.messages.test_transactions import create_application_engine
from tests.store.helpers import create_changeset, open_store
from tests.support.engines import create_qa

pytestmark = pytest.mark.both_databases

MARKER = "private"
ANN = Sender(CHAT_ID, "Ann Privatename", "ann_privateuser")
BOB = Sender("7770001111", "Bob", "bob")
SENDER = f"qa:{ANN.id}"
GROUP, ANN_CHAT = Target("group", "#team"), Target("direct", "DPRIVATECHAT")
event_numbers = itertools.count(1)


def create_event(sender, text="", target=GROUP, kind="message", **fields):
    id = f"e{next(event_numbers)}"
    fields = {"platform_id": id, "raw": {"from": {"id": sender.id, "name": sender.name}, "text": text}} | fields
    return Incoming(id, kind, target, sender, Body(text, plain=True), **fields)


async def receive(bot, *arguments, **fields):
    await bot.receive("qa", event := create_event(*arguments, **fields))
    await bot.until_idle()
    return event


async def export_records(state, **filters):
    return [json.loads(line) async for chunk in state.export(**filters) for line in chunk.splitlines()]


async def list_texts(state):
    return [record["text"] for record in await export_records(state) if record["to"]]


@pytest.fixture
def assert_erased(read_stored_bytes):
    async def check_erasure(bot, remaining_texts, sender=SENDER):
        assert await bot.state.list(text=TEXT)
        checkpoint, count = await bot.state.checkpoint(), await bot.state.erase(sender=sender, dry_run=True)
        assert MARKER.encode() in read_stored_bytes().lower()
        assert await bot.state.erase(sender=sender) == count
        stored = read_stored_bytes().lower()
        assert [value for value in (MARKER, ANN.id) if value.encode() in stored] == []
        assert await list_texts(bot.state) == remaining_texts
        verification = await bot.state.verify(checkpoints=[checkpoint])
        assert (verification.ok, verification.removed_count) == (True, count)

    return check_erasure


async def answer_with_step(inbound):
    await inbound.reply(
        await inbound.run_step("greet", lambda: f"{inbound.sender.name}: {inbound.text}", idempotent=True)
    )


async def create_history(bot):
    await receive(bot, ANN, f"direct {TEXT}", ANN_CHAT)
    await bot.send(f"qa:{ANN_CHAT.id}/thread", f"reminder {TEXT}")
    await bot.send(f"qa:@{ANN.id}", f"invoice {TEXT}")
    await receive(bot, BOB, "lunch?")
    message = await receive(bot, ANN, f"group {TEXT}")
    [reply] = await bot.state.list(newest_first=True, limit=1)
    await bot.edit(reply.id, f"revised {TEXT}")
    await receive(bot, ANN, f"edited {TEXT}", kind="edit", platform_id=message.platform_id)
    await receive(bot, ANN, kind="reaction", value="+1", platform_id="other")
    await bot.send("qa:#team", f"ephemeral {TEXT}", visible_to=ANN.id)
    await bot.send("qa:#team", "announcement")
    await receive(bot, BOB, "agreed", reply_to=message.platform_id, raw={"reply_to_message": message.raw})
    await receive(bot, BOB, "no quote", reply_to=message.platform_id, raw={"parent_user_id": "someone"})


REMAINING_TEXTS = ["lunch?", "Bob: lunch?", "announcement", "Bob: agreed", "no quote", "Bob: no quote"]


@pytest.mark.parametrize("session_scope", ["conversation", "sender"])
async def test_erase_removes_the_person_and_keeps_the_others(database_url, assert_erased, session_scope):
    async with Bot(database_url, answer_with_step, session_scope=session_scope) as bot:
        await create_history(bot)
        await assert_erased(bot, REMAINING_TEXTS)


async def test_export_has_the_same_data_without_other_peoples_messages(database_url):
    async with Bot(database_url, answer_with_step) as bot:
        await create_history(bot)
        quoted = await receive(bot, BOB, "quoted")
        await receive(bot, ANN, "yes", reply_to=quoted.platform_id, raw={"reply_to_message": quoted.raw})
    state = Messages(database_url).state
    records = await export_records(state, sender=SENDER)
    exported = json.dumps(records)
    for prefix in ("direct", "reminder", "invoice", "group", "revised", "edited", "ephemeral"):
        assert f"{prefix} {TEXT}" in exported
    assert "step_completed" in exported
    assert [word for word in ("Bob", BOB.id, "lunch", "agreed", "quoted", "announcement") if word in exported] == []
    rows = csv.DictReader(io.StringIO("".join([chunk async for chunk in state.export("csv", sender=SENDER)])))
    assert [row["id"] for row in rows] == [record["id"] for record in records]
    filtered = await export_records(state, sender=SENDER, to=f"qa:{ANN_CHAT.id}", direction="outbound")
    assert [record["text"] for record in filtered] == [f"{ANN.name}: direct {TEXT}"]


async def test_erase_removes_forwards_mentions_and_copies_of_replies(database_url, assert_erased):
    async def answer_ann(inbound):
        await (answer if inbound.sender == ANN else ignore)(inbound)

    async with Bot(database_url, answer_ann, echo="own") as bot:
        await receive(bot, ANN, f"a long sentence with {TEXT}")
        await bot.wait_until_finished(2)
        [reply], bob_chat = bot.platform.shown("#team"), Target("direct", BOB.id)
        await receive(bot, BOB, "ok", reply_to=reply.id, raw={"reply_to_message": {"text": reply.text}})
        await receive(bot, BOB, kind="action", value="1", platform_id=reply.id, raw={"message": {"text": reply.text}})
        await receive(bot, BOB, TEXT, bob_chat, raw={"forward_origin": {"sender_user": {"id": int(ANN.id)}}})
        await receive(bot, BOB, TEXT, bob_chat, raw={"forward_origin": {"sender_user_name": ANN.name}})
        await receive(bot, BOB, f"ask @{ANN.username.upper()}")
        await bot.send("qa:#other", f"Welcome, <@{ANN.id}>", plain=True)
        await bot.wait_until_finished(8)
        await receive(bot, BOB, "unquoted", reply_to=reply.id)
        await assert_erased(bot, ["unquoted"])


@pytest.mark.parametrize(
    ("target", "has_same_id"),
    [(Target("thread", "#team", "t1"), True), (Target("direct", "self"), True), (GROUP, False)],
    ids=["in a thread", "in the bot's own chat", "without the receipt's id"],
)
async def test_erase_removes_echoes_of_replies(database_url, assert_erased, target, has_same_id):
    async with Bot(database_url, answer) as bot:
        await receive(bot, ANN, TEXT)
        [reply], account = bot.platform.shown("#team"), Sender("bot", is_bot=True)
        await receive(bot, account, reply.text, target, own=True, platform_id=reply.id if has_same_id else "other")
        await receive(bot, account, "same id", Target("group", "#other"), own=True, platform_id=reply.id)
        await assert_erased(bot, ["same id"])


async def test_memory_does_not_grow_with_the_messages_that_contain_a_short_id(database_url, monkeypatch):
    monkeypatch.setattr(log_scan, "SCAN_POSITIONS", 100)
    monkeypatch.setattr(sender_selection, "PAGE_STREAMS", 20)
    store, peak_sizes = open_store(database_url), []
    for numbers in (range(200), range(200, 400), range(400, 2000)):
        store.append([create_changeset(f"{number:0200}", "5") for number in numbers])
        tracemalloc.start()
        assert not sender_selection.SenderSelection(store.database, "qa", "5").summaries
        peak_sizes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    store.database.close()
    # The first run compiles the statements.
    assert peak_sizes[2] < 2 * peak_sizes[1]


async def test_answer_erases_the_askers_event_and_only_its_later_replies(database_url, assert_erased):
    async def handler(inbound):
        await inbound.reply("Asking")
        reason = await inbound.ask_text("Why?", person=ANN.id)
        await inbound.reply(f"{reason.sender.name}: {reason}")

    async with Bot(database_url, handler) as bot:
        await receive(bot, BOB, "refund")
        await receive(bot, ANN, TEXT)
        assert [record["text"] for record in await export_records(bot.state, sender=SENDER)] == [TEXT]
        bob_export = json.dumps(await export_records(bot.state, sender=f"qa:{BOB.id}"))
        assert "refund" in bob_export
        assert MARKER not in bob_export.lower()
        await assert_erased(bot, ["Asking", "Why?"])


@pytest.mark.parametrize("selector", ["address", "sender"])
async def test_unanswered_question_keeps_the_askers_event(database_url, selector):
    async with Bot(database_url, lambda inbound: inbound.ask("Refund?", to=SENDER)) as bot:
        await receive(bot, BOB, "refund")
        assert await bot.state.erase(**{selector: SENDER}) == 1
        assert await list_texts(bot.state) == ["refund"]


async def test_erase_removes_a_clicks_edit_of_a_shared_message(database_url, assert_erased):
    bot = Bot(database_url)

    @bot.on_action
    async def show_choice(click):
        await click.edit_message(f"{click.sender.name} chose {click.value}")

    async with bot:
        poll = await bot.send("qa:#team", "Vote")
        for sender, value in [(ANN, TEXT), (BOB, "tea")]:
            await receive(bot, sender, kind="action", value=value, platform_id=poll.receipt.primary_id)
        await bot.send(SENDER, TEXT)
        await assert_erased(bot, ["Vote", "", "Bob chose tea"])


async def test_export_omits_an_edit_by_another_persons_click(database_url):
    bot = Bot(database_url)

    @bot.on_action
    async def show_choice(click):
        await click.edit_message(f"{click.sender.name} chose {click.value}")

    async with bot:
        await receive(bot, ANN, "start a vote")
        await receive(bot, BOB, kind="action", value="tea", platform_id=bot.platform.shown("#team")[0].id)
        exported = json.dumps(await export_records(bot.state, sender=SENDER))
    assert ("start a vote" in exported, "Bob chose" in exported) == (True, False)


async def test_messages_in_the_outbox_are_selected(database_url):
    messages = Messages(database_url, {"qa": create_qa()})
    await messages.run(until_idle=True)
    with create_application_engine(database_url).begin() as connection:
        messages.enqueue_sync(SENDER, "direct", connection=connection)
        messages.enqueue_sync("qa:#team", "ephemeral", visible_to=ANN.id, connection=connection)
        messages.enqueue_sync("qa:#team", "public", connection=connection)
    assert [each["text"] for each in await export_records(messages.state, sender=SENDER)] == ["direct", "ephemeral"]
    assert await messages.state.erase(sender=SENDER, dry_run=True) == await messages.state.erase(sender=SENDER) == 2
    assert await list_texts(messages.state) == ["public"]


@pytest.mark.parametrize("requested_id", [ANN.id, "US.PRIVATE1"])
async def test_aliases_lead_to_the_same_person(database_url, assert_erased, requested_id):
    stable = Sender("US.PRIVATE1", ANN.name)
    async with Bot(database_url) as bot:
        await receive(bot, ANN, TEXT)
        await receive(bot, stable, TEXT, stable_sender_id=stable.id)
        await receive(bot, ANN, TEXT, stable_sender_id=stable.id, sender_aliases=(ANN.id, stable.id))
        await bot.send(f"qa:{stable.id}", TEXT)
        await receive(bot, BOB, "hello")
        await assert_erased(bot, ["hello", "re: hello"], f"qa:{requested_id}")


async def test_reassigned_id_does_not_disclose_or_erase_its_other_owner(database_url):
    chat = Target("direct", ANN.id)
    async with Bot(database_url) as bot:
        for stable_id, text in [("US.1", "first"), ("US.2", "second")]:
            await receive(bot, ANN, text, chat, stable_sender_id=stable_id, sender_aliases=(ANN.id, stable_id))
        await receive(bot, ANN, "group", stable_sender_id="US.2", sender_aliases=(ANN.id, "US.2"))
        await bot.send(SENDER, "to either")
        await bot.send("qa:#team", "ephemeral to either", visible_to=ANN.id)
        await bot.send("qa:US.1", "to first")
        with pytest.raises(InvalidInput, match=r"more than one person: pass qa:US\.1 or qa:US\.2"):
            await bot.state.erase(sender=SENDER)
        records = await export_records(bot.state, sender="qa:US.1")
        assert [record["text"] for record in records] == ["first", "re: first", "to first"]
        await bot.state.erase(sender="qa:US.1")
        assert await list_texts(bot.state) == ["second", "re: second", "group", "re: group"]


@pytest.mark.parametrize("is_reported_by_platform", [False, True])
async def test_id_of_an_anonymous_sender_does_not_erase_its_group(database_url, is_reported_by_platform):
    async def record_sender(inbound):
        sender_ids.append(inbound.sender.id)

    group, sender_ids = Target("group", "-1001234567890"), []
    async with Bot(database_url, record_sender) as bot:
        await receive(bot, BOB, "lunch?", group)
        sender = Sender(group.id) if is_reported_by_platform else None
        await bot.receive("qa", Incoming("anonymous", "message", group, sender, Body("forget me")))
        await bot.wait_until_finished(2)
        with pytest.raises(InvalidInput, match="'qa:-1001234567890' is a group chat"):
            await bot.state.erase(sender=f"qa:{sender_ids[-1]}")
        assert await list_texts(bot.state) == ["lunch?", "forget me"]


async def test_short_id_and_common_name_match_no_unrelated_message(database_url):
    async with Bot(database_url, ignore) as bot:
        await receive(bot, Sender("5", "Bob"), "mine")
        await receive(bot, BOB, "5", raw={"entities": [{"offset": 5}], "channel_id": 5, "sender_name": "Bob"})
        await receive(bot, BOB, "quote", raw={"quote": {"user_id": 5}})
        await bot.send("qa:15", "5")
        await bot.state.erase(sender="qa:5")
        assert await list_texts(bot.state) == ["5", "5"]


async def test_interrupted_erasure_completes_when_repeated(database_url, read_stored_bytes, monkeypatch):
    replace_streams, calls = stream_erasure.replace_streams, itertools.count()

    def fail_every_second_call(*arguments):
        if next(calls) % 2:
            raise StoreUnavailable("interrupted")
        replace_streams(*arguments)

    async with Bot(database_url, answer_with_step) as bot:
        await create_history(bot)
        count, run_count = await bot.state.erase(sender=SENDER, dry_run=True), 0
        monkeypatch.setattr(erasure, "PAGE_SIZE", 1)
        monkeypatch.setattr(stream_erasure, "replace_streams", fail_every_second_call)
        for run_count in itertools.count(1):  # noqa: B007
            try:
                await bot.state.erase(sender=SENDER)
                break
            except StoreUnavailable:
                pass
        assert run_count == count
        assert MARKER.encode() not in read_stored_bytes().lower()
        assert await list_texts(bot.state) == REMAINING_TEXTS


async def test_erase_removes_reply_committed_after_the_selection(database_url, monkeypatch):
    loop, select = asyncio.get_running_loop(), erasure.SenderSelection

    def reply_after_selection(*arguments):
        selection = select(*arguments)
        asyncio.run_coroutine_threadsafe(bot.send("qa:#team", TEXT, relation=Reply(inbound=event.id)), loop).result()
        return selection

    async with Bot(database_url, ignore) as bot:
        await receive(bot, ANN, TEXT)
        [event] = await bot.list_events()
        monkeypatch.setattr(erasure, "SenderSelection", reply_after_selection)
        assert await bot.state.erase(sender=SENDER) == 2
        assert await list_texts(bot.state) == []


async def test_invalid_arguments_are_rejected(database_url):
    async with Bot(database_url) as bot:
        await receive(bot, ANN, "hello")
        [event] = await bot.list_events()
        await bot.send("qa:#team", f"I am @{event.envelope.account}")
        for arguments, message in [
            ({}, "either address or sender"),
            ({"address": "qa:1", "sender": "qa:1"}, "either address or sender"),
            ({"sender": "ann"}, "channel:id"),
            ({"sender": f"qa:{event.envelope.account}"}, "own account"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                await bot.state.erase(**arguments)
        assert await bot.state.erase(sender=f"other:{ANN.id}") == 0
