"""Engine services for adapters: sequence numbers, served media, delivery reports and access tokens."""

import asyncio

import aiohttp
import pytest

from sendledger import File, InvalidConfig, InvalidMessage, Messages
from sendledger.adapters import Incoming, PlatformError, Report, Target, refused
from sendledger.adapters.qa import QA
from sendledger.adapters.support.redaction import Secrets
from sendledger.adapters.transport.token_cache import AccessToken, Grant
from sendledger.replay.channel import media
from tests.support.ports import allocate_port
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


class SequenceNumberAdapter(QA):
    async def prepare(self, call):
        return {"number": await call.next_number()}


class MediaUrlAdapter(QA):
    async def send(self, call):
        self.url = call.url(call.unit.attachment)
        return await super().send(call)


async def test_sequence_numbers_are_unique_across_chats_and_restarts(database_url):
    channel = SequenceNumberAdapter(prepares=True)
    for _ in range(2):
        async with Messages(database_url, {"qa": channel}) as messages:
            await asyncio.gather(*(messages.send(f"qa:{chat}", "hi") for chat in range(10)))
    assert sorted(post.native["number"] for post in channel.platform.shown()) == list(range(1, 21))


async def test_media_url_is_signed_and_expires(start, monkeypatch):
    channel = MediaUrlAdapter(served_media=True, public_url="https://bot.example")
    messages = await start(channel, webhooks="127.0.0.1:0")

    async def fetch(url):
        local_url = url.replace("https://bot.example", f"http://127.0.0.1:{messages.webhook_port}")
        async with aiohttp.ClientSession() as session, session.get(local_url) as response:
            return response.status, response.content_type, await response.read()

    await messages.send("qa:a", attachments=[File(b"picture", "a b.png")])
    assert await fetch(channel.url) == (200, "image/png", b"picture")
    assert (await fetch(channel.url.replace(".png", ".html")))[0] == 404
    await messages.send("qa:a", attachments=[File(b"<script>", "page.html")])
    assert await fetch(channel.url) == (200, "application/octet-stream", b"<script>")
    monkeypatch.setattr(media, "LIFETIME_SECONDS", -2 * 86400)
    await messages.send("qa:a", attachments=[File(b"old", "old.png")])
    assert (await fetch(channel.url))[0] == 404


async def test_served_upload_requires_public_url(start):
    messages = await start(MediaUrlAdapter(served_media=True))
    with pytest.raises(InvalidMessage, match="public_url"):
        await messages.send("qa:a", attachments=[File(b"picture", "a.png")])


async def test_port_is_shared_only_by_workers_of_one_ledger(sqlite_url, tmp_path):
    address = f"127.0.0.1:{allocate_port()}"

    def create_worker(url):
        return Messages(url, {"qa": QA(public_url="https://bot.example")}, webhooks=address)

    async with create_worker(sqlite_url), create_worker(sqlite_url):
        with pytest.raises(InvalidConfig, match="not by a worker of this ledger"):
            await create_worker(f"sqlite:///{tmp_path}/other.db").__aenter__()


async def test_delivery_report_resolves_unknown_outcome_idempotently(start):
    channel = QA(reconcile=False, delivery_reports=True)
    channel.platform.lose_answer()
    messages = await start(channel)
    result = await messages.send("qa:a", "hi", timeout=0)
    await wait_until(lambda: messages.state.list(status="unknown_after_send"))
    [post] = channel.platform.shown()
    for number, delivery in enumerate(["read", "sent", "delivered"]):
        report = Report(delivery, post.id, post.key if number < 2 else None)
        await messages.receive("qa", Incoming(str(number), target=Target("direct", "a"), report=report))
    await messages.until_idle()
    state = await messages.state.get(result)
    assert (state.status, state.receipt.platform_ids, state.delivery) == ("sent", (post.id,), "read")
    assert not state.duplicates


async def test_revoked_token_is_refreshed_once_before_auth_failure():
    issued_tokens, secrets = [], Secrets()

    async def fetch():
        issued_tokens.append(f"token-{len(issued_tokens)}")
        return Grant(issued_tokens[-1], 3600)

    async def accept(token):
        return token

    async def reject(token):
        raise refused("auth", "invalid token")

    async def get_failure_kind():
        with pytest.raises(PlatformError) as raised:
            await token_cache.call_with_token(reject)
        return raised.value.failure.kind

    token_cache = AccessToken(fetch, secrets)
    assert (
        await asyncio.gather(token_cache.call_with_token(accept), token_cache.call_with_token(accept))
        == ["token-0"] * 2
    )
    assert await get_failure_kind() == "transient"
    assert await token_cache.call_with_token(accept) == "token-1"
    assert [await get_failure_kind(), await get_failure_kind()] == ["transient", "auth"]
    assert secrets.redact("token-2") == "[redacted]"
