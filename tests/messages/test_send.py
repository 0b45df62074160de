import asyncio
from datetime import timedelta

import pytest

from sendledger import (
    Button,
    InvalidConfig,
    KeyReused,
    Messages,
    NotRunning,
    Reply,
    StoreUnavailable,
    WriteUncertain,
    gateway_failure,
)
from sendledger.store.database import CommitUncertain
from sendledger.store.event_store import EventStore
from tests.support.engines import (
    IDEMPOTENT,
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    BlockingAdapter,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
)
from tests.support.wait import wait_for_status

pytestmark = pytest.mark.both_databases


async def test_send_records_every_event_and_returns_receipt(start):
    messages = await start(create_qa())
    result = await messages.send("qa:ann", "hello")
    assert (result.status, result.receipt.primary_id, result.failure, result.durable) == ("sent", "1", None, True)
    path = "intent_recorded batch_rendered attempt_started part_recorded receipt_committed acked"
    assert await get_event_types(messages, result.id) == path.split()


async def test_intent_batch_and_attempt_are_committed_before_call(database_url, start):
    channel = BlockingAdapter(PARTS[0], **SMALL_TEXT_LIMIT)
    sent = await (await start(channel)).enqueue("qa:ann", MULTIPART_TEXT)
    await channel.blocked.wait()
    state = await Messages(database_url).state.get(sent.id)
    channel.proceed.set()
    assert (state.status, [unit.text for unit in state.units], list_calls(channel)) == ("sending", PARTS, [])


@pytest.mark.parametrize("text", ["", " \n "])
async def test_blank_text_is_suppressed(start, text):
    channel = create_qa()
    assert ((await (await start(channel)).send("qa:ann", text)).status, list_calls(channel)) == ("suppressed", [])


async def test_timeout_returns_queued_and_key_gives_later_result(start):
    channel = BlockingAdapter("hello")
    messages = await start(channel)
    queued = await messages.send("qa:ann", "hello", key="k", timeout=0.01)
    channel.proceed.set()
    again = await messages.send("qa:ann", "hello", key="k")
    assert (queued.status, again.status, again.id, list_calls(channel)) == ("queued", "sent", queued.id, ["ann"])


@pytest.mark.parametrize("in_flight", [False, True], ids=["while recording", "while sending"])
async def test_cancelling_caller_does_not_cancel_intent(start, in_flight):
    channel = BlockingAdapter("hello")
    messages = await start(channel)
    sending = asyncio.create_task(messages.send("qa:ann", "hello", key="k"))
    await (channel.blocked.wait() if in_flight else asyncio.sleep(0))
    sending.cancel()
    await channel.blocked.wait()
    channel.proceed.set()
    await wait_for_status(messages, "k", "sent")
    assert (sending.cancelled(), channel.platform.texts()) == (True, ["hello"])


async def test_duplicate_key_returns_first_result_from_every_entry_point(start):
    channel = create_qa()
    messages = await start(channel)
    results = await asyncio.gather(*(messages.send("qa:ann", "hello", key="k") for _ in range(5)))
    results += [await messages.enqueue("qa:ann", "hello", key="k"), messages.enqueue_sync("qa:ann", "hello", key="k")]
    results += await messages.enqueue_many([messages.draft("qa:ann", "hello", key="k")])
    assert (results, list_calls(channel)) == ([results[0]] * 8, ["ann"])


async def test_key_is_scoped_to_target_and_rejects_other_content(start):
    channel = create_qa()
    messages = await start(channel)
    first = await messages.send("qa:ann", "hello", key="k")
    assert (await messages.send("qa:bob", "other", key="k")).id != first.id
    with pytest.raises(KeyReused, match=first.id):
        await messages.send("qa:ann", "other", key="k")
    assert channel.platform.texts() == ["hello", "other"]


@pytest.mark.parametrize("dry_run", [True, False])
async def test_batch_with_conflicting_key_records_nothing(database_url, dry_run):
    messages = Messages(database_url, {"qa": create_qa()})
    with pytest.raises(KeyReused):
        await messages.enqueue_many([messages.draft("qa:ann", text, key="k") for text in "ab"], dry_run=dry_run)
    assert await messages.state.list() == []


async def test_platform_idempotency_keys_are_unique(start):
    channel = create_qa(**IDEMPOTENT, **SMALL_TEXT_LIMIT)
    messages = await start(channel)
    for _ in range(2):
        await messages.send("qa:ann", MULTIPART_TEXT, reply_to="7")
    assert channel.platform.texts() == PARTS * 2


async def test_deleted_attachment_file_is_sent_from_ledger(database_url, tmp_path, start):
    (file := tmp_path / "report.pdf").write_bytes(b"figures")
    await Messages(database_url, {"qa": create_qa()}).enqueue("qa:ann", attachments=[file])
    file.unlink()
    channel = create_qa()
    channel.platform.fail(create_rejection("transient"))
    await (await start(channel)).until_idle()
    assert [(post.file, post.data) for post in channel.platform.shown()] == [("report.pdf", b"figures")]


async def test_long_text_is_split_without_truncation(start):
    channel, words = create_qa(), [f"word{n}" for n in range(5000)]
    await (await start(channel)).send("qa:ann", " ".join(words))
    assert " ".join(channel.platform.texts()).split() == words


async def test_every_part_has_origin_and_thread_and_first_has_quote(start):
    channel, origin = create_qa(**SMALL_TEXT_LIMIT), gateway_failure("missing_api_key")
    await (await start(channel)).send(
        "qa:#room", MULTIPART_TEXT, origin=origin, relation=Reply("7", thread="t", quote="q")
    )
    shown = [(post.origin, post.thread, post.quote) for post in channel.platform.shown()]
    assert shown == [(origin, "t", "q"), (origin, "t", None), (origin, "t", None)]


async def test_long_button_value_is_stored_and_sent_as_short_id(start):
    channel = create_qa()
    messages = await start(channel)
    result = await messages.send("qa:ann", "Choose", buttons=[Button("Yes", "y" * 200)], native={"a": 1}, tags=["t"])
    [shown] = channel.platform.shown()
    assert (len(shown.buttons[0][0].value) <= 64, shown.native) == (True, {"a": 1})
    assert (await messages.state.get(result.id)).intent.body.buttons[0][0].value == "y" * 200
    assert [summary.id for summary in await messages.state.list(tag="t")] == [result.id]


async def test_send_needs_running_engine(database_url):
    with pytest.raises(NotRunning, match="async with"):
        await Messages(database_url, {"qa": create_qa()}).send("qa:ann", "hello")


# Durability


def break_appends(monkeypatch, error):
    def append(store, changes):
        raise error("the disk is full")

    monkeypatch.setattr(EventStore, "append", append)


async def test_required_durability_sends_nothing_unrecorded(start, monkeypatch):
    channel = create_qa()
    messages = await start(channel)
    break_appends(monkeypatch, StoreUnavailable)
    with pytest.raises(StoreUnavailable):
        await messages.send("qa:ann", "hello")
    assert list_calls(channel) == []


async def test_best_effort_sends_directly_only_if_store_is_unavailable(start, monkeypatch):
    messages = await start(create_qa(), durability="best_effort")
    assert (await messages.send("qa:ann", "recorded")).durable
    break_appends(monkeypatch, StoreUnavailable)
    result = await messages.send("qa:ann", "direct")
    assert (result.status, result.durable, result.receipt.primary_id) == ("sent", False, "2")


async def test_uncertain_write_raises_with_id_and_never_sends_directly(start, monkeypatch):
    channel = create_qa()
    messages = await start(channel, durability="best_effort")
    break_appends(monkeypatch, CommitUncertain)
    with pytest.raises(WriteUncertain) as raised:
        await messages.send("qa:ann", "hello", key="k")
    assert (raised.value.id, list_calls(channel)) == (messages.draft("qa:ann", "hello", key="k").id, [])


async def test_disabled_durability_retries_without_recording(start):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    channel.platform.fail(create_rejection("transient"), skip=1)
    messages = await start(channel, durability="disabled")
    result = await messages.send("qa:ann", MULTIPART_TEXT)
    assert (result.status, result.durable, result.receipt.platform_ids) == ("sent", False, ("1", "2", "3"))
    with pytest.raises(InvalidConfig, match="needs durability"):
        await messages.send("qa:ann", "later", send_at=timedelta(hours=1))
    assert await messages.state.list() == []


@pytest.mark.parametrize(("kind", "status"), [("auth", "failed"), ("rate_limit", "failed"), ("conflict", "unknown")])
@pytest.mark.usefixtures("idle_clock")
async def test_direct_send_is_never_queued(start, kind, status):
    channel = create_qa(**NO_RECONCILE)
    channel.platform.fail(create_rejection(kind), times=float("inf"))
    assert (await (await start(channel)).send("qa:ann", "hello", durability="disabled", timeout=0.2)).status == status
