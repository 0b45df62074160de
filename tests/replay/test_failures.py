"""The handling of each kind of platform failure."""

import asyncio
import time
from datetime import timedelta

import pytest

from sendledger import File, Messages
from sendledger.adapters.qa import QA
from sendledger.adapters.telegram import Telegram
from sendledger.domain.channel import Paused
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.store.event_store import EventStore
from tests.support.engines import (
    FAST_RETRY,
    MULTIPART_TEXT,
    PARTS,
    SMALL_TEXT_LIMIT,
    Clock,
    create_qa,
    create_rejection,
    get_event_types,
    list_calls,
    revoke_credentials,
)
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_for_event, wait_for_status, wait_until

pytestmark = pytest.mark.both_databases


@pytest.fixture
async def server():
    async with TelegramServer() as server:
        yield server


def create_telegram(server, token=TOKEN):
    return Telegram(token, server.url, rate_limit=False, **FAST_RETRY)


async def test_transient_failure_is_retried_with_exponential_backoff(start):
    channel = create_qa(max_backoff=10)
    channel.platform.fail(create_rejection("transient"), times=4)
    messages = await start(channel)
    result = await messages.send("qa:ann", "hello")
    delays = [entry.event.delay for entry in await messages.state.history(result.id) if entry.type == "retry_scheduled"]
    assert (result.status, channel.platform.texts(), len(delays)) == ("sent", ["hello"], 4)
    assert all(0.005 * 2**index <= delay <= 0.01 * 2**index for index, delay in enumerate(delays))


@pytest.mark.parametrize(
    ("failure", "status", "call_count"),
    [
        (create_rejection("transient"), "failed", 2),
        (create_rejection("transient", outage=True), "sent", 5),
        (create_rejection("rate_limit"), "sent", 5),
    ],
    ids=["transient", "outage", "rate limit"],
)
async def test_max_attempts_excludes_outages_and_rate_limits(start, failure, status, call_count):
    channel = create_qa(max_attempts=2)
    channel.platform.fail(failure, times=4)
    assert ((await (await start(channel)).send("qa:ann", "hello")).status, len(list_calls(channel))) == (
        status,
        call_count,
    )


@pytest.mark.parametrize("kind", ["not_found", "permission"])
async def test_permanent_rejection_fails_only_that_message_without_retry(database_url, kind):
    channel = create_qa()
    channel.platform.fail(create_rejection(kind), chat="gone", times=10)
    for _ in range(2):
        async with Messages(database_url, {"qa": channel}) as messages:
            result = await messages.send("qa:gone", "hello", key="k")
            assert (result.status, result.failure) == ("failed", create_rejection(kind))
            assert (await messages.send("qa:ann", "hello")).status == "sent"
    assert list_calls(channel) == ["gone", "ann", "ann"]


async def test_retry_resumes_at_first_unit_without_receipt(start):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    channel.platform.fail(create_rejection("permission"), skip=1)
    messages = await start(channel)
    result = await messages.send("qa:ann", MULTIPART_TEXT)
    assert (result.status, result.receipt.platform_ids) == ("partial_failed", ("1",))
    await messages.state.retry(result.id)
    await wait_for_status(messages, result.id, "sent")
    assert channel.platform.texts() == PARTS


async def test_best_effort_parts_skips_rejected_unit(start):
    channel = create_qa(**SMALL_TEXT_LIMIT)
    channel.platform.fail(create_rejection("permission"), skip=1)
    result = await (await start(channel)).send("qa:ann", MULTIPART_TEXT, atomicity="best_effort_parts")
    assert (result.status, channel.platform.texts()) == ("partial_failed", PARTS[::2])


@pytest.mark.parametrize(("rejection_count", "status", "expected_texts"), [(1, "sent", ["bold"]), (5, "failed", [])])
async def test_rejected_markup_falls_back_to_plain_text_once(server, start, rejection_count, status, expected_texts):
    server.fail(400, "Bad Request: can't parse entities", times=rejection_count)
    result = await (await start(create_telegram(server))).send("qa:1", "**bold**")
    assert (result.status, server.texts(1)) == (status, expected_texts)
    assert [fields["text"] for fields in server.calls("sendMessage")] == ["<b>bold</b>", "bold"]


async def test_rejected_photo_falls_back_to_file(server, start):
    result = await (await start(create_telegram(server))).send("qa:1", "look", attachments=[File(b"no image", "a.png")])
    [posted] = server.messages(1)
    assert (result.status, posted["caption"], posted["document"]["file_name"]) == ("sent", "look", "a.png")


async def test_migrated_group_is_rerouted(server, start):
    server.configure(-5, migrated_to=-1005)
    messages = await start(create_telegram(server))
    result = await messages.send("qa:-5", "hello")
    assert (await wait_for_event(messages, result.id, "rerouted")).target.id == result.receipt.target.id == "-1005"
    await messages.edit(result, "edited")
    assert server.texts(-1005) == ["edited"]


async def test_auth_failure_pauses_channel_until_resumed(database_url, start):
    channel = create_qa(backoff=600, max_backoff=600)
    channel.platform.fail(create_rejection("auth"))
    messages = await start(channel)
    results = [await messages.send(f"qa:{chat}", "hello") for chat in ("ann", "bob")]
    await messages.until_idle()
    assert [(result.status, result.failure.kind) for result in results] == [("queued", "auth")] * 2
    assert channel.platform.calls == [("send", "ann")]
    await wait_until(lambda: Messages(database_url).state.resume("qa"))
    for result in results:
        await wait_for_status(messages, result.id, "sent")


async def test_auth_pause_is_stored_before_wait_returns(start, monkeypatch):
    append = EventStore.append

    def append_with_slow_pause(event_store, changesets):
        if any(isinstance(event, Paused) for changeset in changesets for event in changeset.events):
            time.sleep(0.1)  # Injected commit latency.
        return append(event_store, changesets)

    monkeypatch.setattr(EventStore, "append", append_with_slow_pause)
    channel = create_qa()
    revoke_credentials(channel.platform)
    messages = await start(channel)
    queued = await messages.enqueue("qa:ann", "hello")
    await wait_until(lambda: channel.platform.calls)
    assert (await messages.wait(queued.id)).failure.kind == "auth"
    assert (await messages.state.channel("qa")).pause.reason == "auth"


async def test_auth_pause_survives_restart_and_ends_with_new_credentials(database_url, server):
    for token, request_count in [("123456:revoked", 1), ("123456:revoked", 1), (TOKEN, 2)]:
        async with Messages(database_url, {"tg": create_telegram(server, token)}) as messages:
            await messages.send("tg:1", "hello", key="k")
            await messages.until_idle()
            assert sum(request.method == "sendMessage" for request in server.requests) == request_count
    assert (server.texts(1), (await messages.state.channel("tg")).pause) == (["hello"], None)


async def test_restart_expires_old_messages_and_rate_limits_the_rest(database_url, start):
    producer = MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=Clock(offset_seconds=-3 * 86400))
    await producer.enqueue_many([producer.draft(f"qa:{index}", "stale") for index in range(100)])
    await producer.enqueue_many(
        [producer.draft(f"qa:{index}", "unexpired", expire_after=timedelta(days=4)) for index in range(5)]
    )
    started_at, channel = Clock().now(), create_qa(account_rate=20)
    messages = await start(channel)
    await messages.until_idle()
    expired = await messages.state.list(status="failed")
    assert (len(expired), channel.platform.texts()) == (100, ["unexpired"] * 5)
    assert all("expired" in summary.detail for summary in expired)
    assert channel.platform.shown()[-1].at - started_at >= 4 / 20
    await messages.state.retry(expired[0].id)
    await wait_for_status(messages, expired[0].id, "sent")


@pytest.mark.parametrize(
    "failure",
    [create_rejection("transient"), create_rejection("rate_limit", retry_after=600), create_rejection("auth")],
)
async def test_expiry_bounds_every_wait(start, failure):
    channel = create_qa(backoff=600, max_backoff=600)
    channel.platform.fail(failure)
    messages = await start(channel)
    sent = await messages.enqueue("qa:ann", "hello", expire_after=0.2)
    assert "expired" in (await wait_for_status(messages, sent.id, "failed")).failure.detail


async def test_scheduled_send_lifetime_starts_at_due_time(database_url, start):
    producer = MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=Clock(offset_seconds=-3 * 86400))
    results = [await producer.enqueue("qa:ann", f"day {days}", send_at=timedelta(days=days)) for days in (1, 2.5)]
    messages = await start(create_qa())
    await messages.until_idle()
    assert [result.status for result in await messages.state.results([result.id for result in results])] == [
        "failed",
        "sent",
    ]


async def test_prepare_step_is_retried_after_lost_response(start):
    channel = create_qa(prepares=True)
    channel.platform.lose_answer(method="prepare")
    messages = await start(channel)
    result = await messages.send("qa:ann", "hello")
    assert (result.status, len(list_calls(channel, "prepare"))) == ("sent", 2)
    assert "outcome_unknown" not in await get_event_types(messages, result.id)


async def test_unstorable_prepare_result_fails_message(start):
    class UnstorablePrepareAdapter(QA):
        async def prepare(self, call):
            return {"upload": object()}

    result = await (await start(UnstorablePrepareAdapter(prepares=True))).send("qa:ann", "hello")
    assert (result.status, "cannot be stored" in result.failure.detail) == ("failed", True)


async def test_cancelled_error_from_adapter_does_not_block_conversation(start):
    class CancellingAdapter(QA):
        async def send(self, call):
            if call.unit.text == "first":
                raise asyncio.CancelledError
            return await super().send(call)

    messages = await start(CancellingAdapter(reconcile=False, **FAST_RETRY))
    statuses = [(await messages.send("qa:ann", text)).status for text in ("first", "next")]
    assert statuses == ["unknown", "sent"]
