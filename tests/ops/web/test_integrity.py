import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from sendledger.messages.admin import state
from sendledger.ops.web.openapi import CHECKPOINT_PATH, VERIFICATION_PATH
from tests.ops.web.clients import READ_TOKEN
from tests.ops.web.test_api import create_validating_client
from tests.support.wait import wait_until


@pytest.fixture
async def api(client, worker):
    await worker.send("qa:ann", "100 EUR")
    await worker.until_idle()
    return await create_validating_client(client)


async def verify(api, *checkpoints):
    return await api.call(
        "GET", VERIFICATION_PATH, token=READ_TOKEN, params=[("checkpoint", text) for text in checkpoints]
    )


async def test_api_verifies_its_checkpoint_and_rejects_another(api):
    checkpoint = (await api.call("GET", CHECKPOINT_PATH, token=READ_TOKEN))[1]["checkpoint"]
    assert (await verify(api, checkpoint))[1]["ok"]
    status, body = await verify(api, checkpoint, f"1:{'f' * 64}")
    assert (status, body["ok"], [problem["kind"] for problem in body["problems"]]) == (200, False, ["checkpoint"])
    assert (await verify(api, "nonsense"))[0] == (await verify(api, ""))[0] == 422
    assert (await api.call("GET", VERIFICATION_PATH, params={"checkpoints": checkpoint}))[0] == 422


async def test_only_one_verification_runs_at_a_time(api, client, monkeypatch):
    started, may_finish, verify_ledger = threading.Event(), threading.Event(), state.verify_ledger

    def verify_after_signal(*arguments):
        started.set()
        may_finish.wait(30)
        return verify_ledger(*arguments)

    monkeypatch.setattr(state, "verify_ledger", verify_after_signal)
    first = asyncio.create_task(verify(api))
    await wait_until(started.is_set)
    assert (await verify(api))[0] == 429
    assert "Verifying" in (await (await client.sign_in()).get("/integrity")).text
    may_finish.set()
    assert (await first)[0] == (await verify(api))[0] == 200


async def test_read_only_token_verifies_in_the_console(api, client, worker, database_url):
    async def read_result():
        page = (await client.get("/integrity")).text
        return "Verified at" in page and page

    await client.sign_in(READ_TOKEN)
    checkpoint = await worker.state.checkpoint()
    assert checkpoint in (await client.get("/integrity")).text
    assert (await client.submit("/integrity", checkpoints="nonsense")).status == 422
    await client.submit("/integrity", checkpoints=checkpoint)
    assert "No problems" in await wait_until(read_result)
    with closing(sqlite3.connect(database_url.removeprefix("sqlite:///"))) as connection, connection:
        connection.execute("UPDATE sendledger_events SET state = replace(state, '100 EUR', '900 EUR')")
    await client.submit("/integrity")
    assert 'bad">modified<' in await wait_until(read_result)
