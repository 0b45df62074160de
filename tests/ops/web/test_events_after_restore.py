"""A consumer that resumes after a restore gets every event, or an error that names the position to resume from."""

import json
import re
import shutil
from contextlib import asynccontextmanager
from itertools import pairwise

from sqlalchemy import create_engine

from sendledger import Messages
from sendledger.messages.config import Config
from sendledger.ops.web.auth import Authenticator
from sendledger.ops.web.server import run_server
from tests.ops.web.clients import EVENTS_PATH, TOKENS, Client, build_auth_header
from tests.ops.web.test_events import STREAM_HEADERS, read_all_events
from tests.support.engines import create_qa


def open_ledger(path):
    return Messages(f"sqlite:///{path}", {"qa": create_qa()})


async def send_messages(path, *keys):
    messages = open_ledger(path)
    await messages.enqueue_many(messages.draft("qa:ann", "Hi", key=key) for key in keys)
    await messages.run(until_idle=True)


@asynccontextmanager
async def serve_ledger(path):
    config = Config(f"sqlite:///{path}", channels={"qa": {"type": "qa"}})
    async with run_server(config, Authenticator(TOKENS), "127.0.0.1:0") as url, (client := Client(url)).session:
        yield client


async def read_resume_position(client, after):
    path = f"{EVENTS_PATH}?after={after}"
    page, stream = [await client.get(path, headers=headers) for headers in (build_auth_header(), STREAM_HEADERS)]
    assert (page.status, stream.status, page.text) == (409, 409, stream.text)
    return int(re.search(r"after=(\d+)", page.text)[1])


async def test_discarded_position_is_rejected_after_the_log_has_passed_it(tmp_path):
    path, backup_path = tmp_path / "original.db", tmp_path / "backup.db"
    await send_messages(path, "kept")
    backup_position = await open_ledger(path).state.backup(backup_path)
    await send_messages(path, "lost")
    last_position = await open_ledger(path).state.position()
    for keys in ("ab", "cdef"):  # The second restore of this backup discards the events of the first.
        path = shutil.copy(backup_path, tmp_path / f"{keys}.db")
        await send_messages(path, *keys)
        async with serve_ledger(path) as client:
            assert await read_resume_position(client, last_position) == backup_position
            events = await read_all_events(client, limit=2)
            assert {event["key"] for event in events} == {"kept", *keys}
            async with client.open_stream(after=1) as stream:
                assert await stream.read_until(position=events[-1]["position"]) == events[1:]
                await send_messages(path, "live")
                live_events = await stream.read_until(key="live", type="acked")
            assert await read_all_events(client) == events + live_events
        assert events[-1]["position"] > last_position
        last_position = events[-1]["position"]


async def test_backup_of_a_restored_ledger_keeps_its_positions(tmp_path):
    paths, events = [tmp_path / f"{index}.db" for index in range(4)], []
    for path, backup_path in pairwise(paths):
        await send_messages(path, path.stem)
        async with serve_ledger(path) as client:
            previous_events, events = events, await read_all_events(client)
        assert events[: len(previous_events)] == previous_events and events[-1]["key"] == path.stem
        await open_ledger(path).state.backup(backup_path)


async def test_position_of_a_row_that_was_staged_in_the_backup_is_not_shared(tmp_path):
    path, backup_path = tmp_path / "original.db", tmp_path / "backup.db"
    await send_messages(path, "kept")
    messages, engine = open_ledger(path), create_engine(f"sqlite:///{path}")
    head = await messages.state.position()
    with engine.begin() as connection:
        messages.enqueue_sync("qa:ann", "Hi", key="staged", connection=connection)
    engine.dispose()
    assert await messages.state.backup(backup_path) == head + 1
    async with serve_ledger(backup_path) as client:
        assert await read_resume_position(client, head + 1) == head
        await open_ledger(backup_path).state.mark_restored()
        assert await read_resume_position(client, head + 1) == head
        page = json.loads((await client.get(f"{EVENTS_PATH}?after={head}", headers=build_auth_header())).text)
    assert (page["events"][0]["key"], page["events"][0]["type"]) == ("staged", "intent_recorded")
