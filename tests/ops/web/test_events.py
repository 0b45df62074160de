import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from yarl import URL

from sendledger import Messages
from sendledger.domain.errors import StoreUnavailable
from sendledger.messages.admin import message_events
from sendledger.messages.config import Config
from sendledger.ops.web import event_api, event_feed, server
from sendledger.ops.web.auth import Authenticator
from sendledger.store import restore_point
from tests.ops.web.clients import (
    EVENTS_PATH,
    READ_TOKEN,
    TOKEN,
    TOKENS,
    Client,
    build_auth_header,
    create_failed_message,
)
from tests.ops.web.test_api import create_validating_client
from tests.support.engines import create_qa
from tests.support.wait import wait_for_event, wait_until

STREAM_HEADERS = build_auth_header() | {"Accept": "text/event-stream"}


async def read_all_events(client, token=TOKEN, **params):
    api, events, page = await create_validating_client(client), [], {"next": 0, "has_more": True}
    while page["has_more"]:
        _, page = await api.call("GET", EVENTS_PATH, token=token, params=params | {"after": page["next"]})
        events += page["events"]
    return events


@pytest.mark.both_databases
async def test_pages_have_each_event_once_with_its_resulting_status(client, worker, platform):
    (inbound,) = await worker.receive("qa", platform.say("ann", "Private text").raw)
    sent, failed_id = await worker.send("qa:ann", "Private text", key="k"), await create_failed_message(worker)
    await wait_for_event(worker, sent.id, "acked")
    events = await read_all_events(client, limit=2)
    positions = [event["position"] for event in events]
    assert positions == sorted(set(positions)) and "Private" not in json.dumps(events)
    for id in (inbound.id, sent.id):
        expected = [(step.version, step.type, step.status) for step in (await worker.state.timeline(id)).steps]
        assert [(item["version"], item["type"], item["status"]) for item in events if item["id"] == id] == expected
    first, *_, last = (event for event in events if event["id"] == sent.id)
    assert (first["outcome"], first["finished"], first["platform_ids"]) == ("queued", False, [])
    expected = {"key": "k", "channel": "qa", "to": "qa:ann", "outcome": "sent", "finished": True}
    assert (expected | {"platform_ids": list(sent.receipt.platform_ids)}).items() <= last.items()
    assert next(event for event in events if event["type"] == "failed")["failure"]["kind"] == "permission"
    assert {event["id"] for event in events} == {inbound.id, sent.id, failed_id}


async def test_stream_starts_at_the_end_and_resumes_from_the_last_event_id(client, worker):
    await worker.send("qa:ann", "Before", key="before")
    async with client.open_stream(READ_TOKEN) as stream:
        await worker.send("qa:ann", "First", key="first")
        first_events = await stream.read_until(key="first", type="attempt_started")
    await worker.send("qa:ann", "Second", key="second")
    async with client.open_stream(headers={"Last-Event-ID": str(first_events[-1]["position"])}, after=0) as stream:
        await worker.send("qa:ann", "Third", key="third")
        later_events = await stream.read_until(key="third", type="acked")
    assert first_events + later_events == [event for event in await read_all_events(client) if event["key"] != "before"]


@pytest.mark.both_databases
async def test_streams_miss_nothing_while_they_catch_up_with_a_writer(client, worker, monkeypatch):
    monkeypatch.setattr(event_feed, "PAGE_SIZE", 3)
    monkeypatch.setattr(event_feed, "POLL_SECONDS", 0.001)

    async def read_stream():
        async with client.open_stream(after=0) as stream:
            return await stream.read_until(key="k19", type="acked")

    readers = []
    for index in range(20):
        readers += [asyncio.create_task(read_stream())] if index % 4 == 0 else []
        await worker.send("qa:ann", "Hi", key=f"k{index}")
    assert await asyncio.gather(*readers) == [await read_all_events(client)] * 5


async def test_streams_at_the_end_of_the_log_share_one_read(client, worker, monkeypatch):
    read_page, read_positions = message_events._read_page, []

    def record_read(*arguments):
        page = read_page(*arguments)
        read_positions.extend(event.position for event in page.events)
        return page

    monkeypatch.setattr(message_events, "_read_page", record_read)
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(client.open_stream()) for _ in range(30)]
        await worker.send("qa:ann", "Hi")
        first, *others = [await stream.read_until(type="acked") for stream in streams]
    assert others == [first] * 29
    assert read_positions == [event["position"] for event in first]


async def test_heartbeat_advances_the_position_past_other_channels(client, worker, monkeypatch):
    monkeypatch.setattr(event_api, "HEARTBEAT_SECONDS", 0.02)
    async with client.open_stream(channel="other") as stream:
        await wait_for_event(worker, (await worker.send("qa:ann", "Hi")).id, "acked")
        head = await worker.state.position()
        while int((block := await stream.read_block())["id"]) < head:
            assert "data" not in block
    assert block == {"": "heartbeat", "id": str(head)}


@pytest.mark.both_databases
async def test_erased_message_leaves_only_its_tombstone(client, worker):
    async with client.open_stream() as first_stream:
        sent = await worker.send("qa:ann", "Hi", key="private-key")
        await first_stream.read_until(type="acked")
        await worker.state.erase("qa:ann")
        async with client.open_stream(after=0) as stream:
            (event,) = await stream.read_until(type="erased")
        assert await first_stream.read_until(type="erased") == await read_all_events(client) == [event]
    assert (event["id"], event["status"], event["key"], event["to"]) == (sent.id, "erased", None, None)


async def test_stream_outlasts_a_database_failure(client, worker, monkeypatch):
    monkeypatch.setattr(event_feed, "RETRY_SECONDS", 0.01)
    read_page, errors = message_events._read_page, [StoreUnavailable("connection lost")]

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return read_page(*arguments)

    monkeypatch.setattr(message_events, "_read_page", fail_once)
    async with client.open_stream() as stream:
        await worker.send("qa:ann", "Hi")
        assert (await stream.read_until(type="acked"))[0]["type"] == "intent_recorded"
    assert not errors


async def test_stream_ends_when_the_log_shrinks(client, worker, monkeypatch):
    async with client.open_stream() as stream:
        await worker.send("qa:ann", "Hi")
        await stream.read_until(type="acked")
        monkeypatch.setattr(restore_point, "get_head_position", lambda session: 1)
        assert await stream.content.read() == b""


async def test_invalid_position_is_rejected(client):
    for headers in (build_auth_header(), STREAM_HEADERS):
        for query, last_event_id, status, fragment in [
            ("after=5", "", 409, "position 5"),
            ("after=-1", "", 422, "after"),
            ("", "x", 422, "Last-Event-ID"),
        ]:
            response = await client.get(f"{EVENTS_PATH}?{query}", headers=headers | {"Last-Event-ID": last_event_id})
            assert (response.status, fragment in response.text) == (status, True), response


async def test_token_has_a_limit_of_open_streams(client, monkeypatch):
    monkeypatch.setattr(event_api, "MAX_STREAMS_PER_TOKEN", 1)
    async with client.open_stream(), client.open_stream(READ_TOKEN):
        assert (await client.get(EVENTS_PATH, headers=STREAM_HEADERS)).status == 429


async def test_revoked_token_loses_its_streams_and_sessions(serve, worker):
    client = await serve(authenticator=(authenticator := Authenticator(TOKENS)))
    await client.sign_in(READ_TOKEN)
    async with client.open_stream(READ_TOKEN) as revoked_stream, client.open_stream() as stream:
        authenticator.replace_tokens({TOKEN: TOKENS[TOKEN], "rotated-token-0123456789": TOKENS[READ_TOKEN]})
        await worker.send("qa:ann", "Hi")
        await stream.read_until(type="acked")
        assert b"data" not in await revoked_stream.content.read()
    assert (await client.get("/")).status == 401


@asynccontextmanager
async def open_stalled_stream(url, database_url, monkeypatch):
    """Open a stream that is never read. Yield the server's transport once its buffer is full."""
    producer, transports = Messages(database_url, {"qa": create_qa()}), []
    await producer.enqueue_many(producer.draft("qa:ann", "Hi", key=f"{index:0500}") for index in range(1000))
    write_events = event_api.EventStreams._write_events

    def shrink_send_buffer(self, request, *arguments):
        request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        transports.append(request.transport)
        return write_events(self, request, *arguments)

    monkeypatch.setattr(event_api.EventStreams, "_write_events", shrink_send_buffer)
    monkeypatch.setattr(event_feed, "PAGE_SIZE", 20)
    headers = "".join(f"{name}: {value}\r\n" for name, value in (STREAM_HEADERS | {"Host": "localhost"}).items())
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", URL(url).port))
        connection.sendall(f"GET {EVENTS_PATH}?after=0 HTTP/1.1\r\n{headers}\r\n".encode())
        transport = (await wait_until(lambda: transports))[0]
        await wait_until(lambda: transport.is_closing() or transport.get_write_buffer_size() > 64 << 10)
        yield transport


async def test_stalled_client_delays_no_other_and_no_shutdown(database_url, monkeypatch):
    monkeypatch.setattr(server, "SHUTDOWN_SECONDS", 3600)
    config = Config(database_url, channels={"qa": {"type": "qa"}})
    async with AsyncExitStack() as clients, asyncio.timeout(30):
        async with server.run_server(config, Authenticator(TOKENS), "127.0.0.1:0") as url:
            await clients.enter_async_context((client := Client(url)).session)
            transport = await clients.enter_async_context(open_stalled_stream(url, database_url, monkeypatch))
            stream = await clients.enter_async_context(client.open_stream(after=0))
            events = await stream.read_until(key=f"{999:0500}")
            assert transport.get_write_buffer_size() < 200_000 < len(json.dumps(events)) / 3
        assert transport.is_closing()
        assert await stream.content.read() == b""


async def test_stalled_client_is_disconnected(client, database_url, monkeypatch):
    monkeypatch.setattr(event_api, "WRITE_TIMEOUT_SECONDS", 0.05)
    async with open_stalled_stream(client.url, database_url, monkeypatch) as transport:
        await wait_until(transport.is_closing)
