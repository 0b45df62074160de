"""`/livez` and `/readyz` on the probe server."""

import asyncio
import threading

import aiohttp
import pytest

from sendledger import InvalidConfig, Messages
from sendledger.messages import engine, probes
from tests.support.engines import create_qa, revoke_credentials
from tests.support.postgres import start_dedicated_server
from tests.support.wait import wait_until

ALIVE, READY = (200, "alive"), (200, "ready")
NO_DATABASE = (503, "the database is unavailable")


async def get_response(url):
    async with aiohttp.request("GET", url) as response:
        return response.status, await response.text()


async def wait_for_readiness(url, expected):
    async def has_expected_response():
        assert await get_response(f"{url}/livez") == ALIVE
        return await get_response(f"{url}/readyz") == expected

    await wait_until(has_expected_response)


async def test_readiness_follows_the_lifecycle(sqlite_url, monkeypatch):
    may_start, may_stop, is_in_hook = threading.Event(), asyncio.Event(), asyncio.Event()
    monkeypatch.setattr(engine, "complete_restore", lambda _: may_start.wait(30))
    messages = Messages(sqlite_url, {"qa": create_qa()}, health_listen="127.0.0.1:0")

    @messages.after_commit
    async def delay_shutdown(*_):
        is_in_hook.set()
        await may_stop.wait()

    async with messages.serve_probes() as url:
        await wait_for_readiness(url, (503, "the engine is not running"))
        starting = asyncio.create_task(messages.__aenter__())
        await wait_for_readiness(url, (503, "the engine is starting"))
        may_start.set()
        await starting
        await wait_for_readiness(url, READY)
        await messages.enqueue("qa:ann", "hello")
        await is_in_hook.wait()
        stopping = asyncio.create_task(messages.__aexit__())
        await wait_for_readiness(url, (503, "the engine is stopping"))
        may_stop.set()
        await stopping
        await wait_for_readiness(url, (503, "the engine is not running"))


async def test_rejected_credentials_leave_the_worker_ready(sqlite_url):
    messages = Messages(sqlite_url, {"qa": (channel := create_qa())})
    revoke_credentials(channel.platform)
    async with messages.serve_probes("127.0.0.1:0") as url, messages:
        assert (await messages.send("qa:ann", "hello")).failure.kind == "auth"
        assert await get_response(f"{url}/readyz") == READY
        assert (await get_response(f"{url}/health"))[0] == 404


async def test_database_outage_fails_only_readiness(postgres_installed):
    with start_dedicated_server(fsync=False) as server:
        messages = Messages(server.url, {"qa": create_qa()})
        async with messages.serve_probes("127.0.0.1:0") as url, messages:
            await wait_for_readiness(url, READY)
            await asyncio.to_thread(server.crash)
            await wait_for_readiness(url, NO_DATABASE)
            await asyncio.to_thread(server.start)
            await wait_for_readiness(url, READY)


async def test_concurrent_probes_share_one_query_and_time_out(sqlite_url, monkeypatch):
    queries, may_respond = [], asyncio.Event()

    async def hang(store):
        queries.append(store)
        return await may_respond.wait()

    monkeypatch.setattr(probes, "DATABASE_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(probes, "_is_database_available", hang)
    messages = Messages(sqlite_url)
    async with messages.serve_probes("127.0.0.1:0") as url, messages:
        assert set(await asyncio.gather(*(get_response(f"{url}/readyz") for _ in range(10)))) == {NO_DATABASE}
        assert len(queries) == 1
        may_respond.set()


async def test_invalid_or_occupied_address_is_rejected(sqlite_url):
    with pytest.raises(InvalidConfig, match="'8081' is not an address"):
        Messages(sqlite_url, health_listen="8081")
    async with Messages(sqlite_url).serve_probes("127.0.0.1:0") as url:
        address = url.removeprefix("http://")
        with pytest.raises(InvalidConfig, match=f"cannot listen on {address}"):
            await Messages(sqlite_url, health_listen=address).run(until_idle=True)
