"""Every HTTP adapter, behind a proxy that responds instead of the platform."""

import time
from functools import cache

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from msgspec.structs import replace

from sendledger import Messages, Receipt
from sendledger.adapters import Body, Call, Intent, PlatformError, ReceiptPart
from sendledger.adapters.discord import Discord
from sendledger.adapters.feishu import Feishu
from sendledger.adapters.google_chat import GoogleChat
from sendledger.adapters.http import Http, Upload
from sendledger.adapters.line import Line
from sendledger.adapters.matrix import Matrix
from sendledger.adapters.mattermost import Mattermost
from sendledger.adapters.nextcloud_talk import NextcloudTalk
from sendledger.adapters.qq import QQ
from sendledger.adapters.signal import Signal
from sendledger.adapters.slack import Slack
from sendledger.adapters.support.redaction import Secrets
from sendledger.adapters.synology_chat import SynologyChat
from sendledger.adapters.teams import Teams
from sendledger.adapters.telegram import Telegram
from sendledger.adapters.tlon import Tlon
from sendledger.adapters.twitch import Twitch
from sendledger.adapters.whatsapp import WhatsApp
from sendledger.adapters.zalo import Zalo
from tests.support.wait import wait_until

KEY = "k3yK3yk3yK3y"
ADAPTERS = {
    "discord": (lambda url: Discord(f"a.b.{KEY}", url), "123456789012345678"),
    "feishu": (lambda url: Feishu("cli_a", KEY, api_url=url), "oc_chat"),
    "google_chat": (
        lambda url: GoogleChat("bot@example.org", create_private_key(), api_url=url, token_url=f"{url}/token"),
        "spaces/AAA",
    ),
    "line": (lambda url: Line(KEY, url), "U" + "a" * 32),
    "matrix": (lambda url: Matrix(KEY, url), "!room:example.org"),
    "mattermost": (lambda url: Mattermost(KEY, url), "a" * 26),
    "nextcloud_talk": (lambda url: NextcloudTalk(url, user="bot", app_password=KEY), "n3xtc10ud"),
    "qq": (lambda url: QQ("1", KEY, api_url=url, token_url=f"{url}/token", proactive=True), "user/ABC"),
    "signal": (lambda url: Signal("+15550000001", url), "+15550000002"),
    "slack": (lambda url: Slack(f"xoxb-{KEY}", url), "C012345678"),
    "synology_chat": (lambda url: SynologyChat(url, KEY), "channel"),
    "teams": (lambda url: Teams("app", KEY, "tenant", api_url=url, login_url=url), "a:chat"),
    "telegram": (lambda url: Telegram(f"1:{KEY}", url), "7"),
    "tlon": (lambda url: Tlon("~zod", "lidlut-tabwed-pillex-ridrup", url), "~nec"),
    "twitch": (lambda url: Twitch("id", KEY, KEY, api_url=url, auth_url=url), "12826"),
    "whatsapp": (lambda url: WhatsApp(KEY, "1", api_url=url), "15550000002"),
    "zalo": (lambda url: Zalo(f"1:{KEY}", url), "chat"),
}
PAGES = [
    ("text/html", "<html><body>nginx</body></html>"),
    ("text/plain", "default backend"),
    ("application/json", '{"status": "down", "error": "Not Found"}'),
    ("text/plain", ""),
]
NOT_POSTED_STATUSES = [301, 307, 308, 400, 401, 403, 404, 405, 407, 410, 413, 511]
UNKNOWN_STATUSES = [302, 303, 409, 499, 500, 502, 503]
TOKEN_RESPONSE = dict.fromkeys(["access_token", "refresh_token", "tenant_access_token"], f"issued-{KEY}")
TOKEN_RESPONSE |= {"code": 0, "expire": 3600, "expires_in": 3600, "user_id": "1", "login": "bot"}


@cache
def create_private_key():
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*encoding).decode()


class Proxy:
    def __init__(self):
        self.status, self.page, self.grants_tokens, self.request_count = 404, PAGES[0], True, 0

    async def handle_request(self, request):
        await request.read()
        if self.grants_tokens and request.path.endswith(("/token", "/internal", "/validate", "/login")):
            return web.json_response(TOKEN_RESPONSE, headers={"Set-Cookie": f"urbauth-~zod={KEY}"})
        self.request_count += 1
        if self.status is None:
            return web.json_response({"ok": True, "result": {"message_id": 1, "id": 1, "username": "bot"}})
        return web.Response(status=self.status, content_type=self.page[0], text=self.page[1])


@pytest.fixture
async def proxy():
    proxy = Proxy()
    async with RawTestServer(proxy.handle_request) as server:
        proxy.url = f"http://127.0.0.1:{server.port}"
        yield proxy


@pytest.fixture(params=ADAPTERS)
async def channel(request, proxy):
    create_adapter, address = ADAPTERS[request.param]
    adapter = create_adapter(proxy.url)
    yield adapter, address
    await adapter.close()


def create_call(adapter, address, message_id="m"):
    target, body = adapter.parse_target(address), Body("hi")
    unit = adapter.render(message_id, body)[0]
    if isinstance(adapter, Tlon):
        unit = replace(unit, prepared={"model": None, "sent": 1})
    intent, deadline = Intent("c", address, target, body, 60), time.monotonic() + 60
    return Call(message_id, intent, target, unit, (), 0, False, None, time.monotonic, deadline, receipt_lookup=object())


def create_receipt(adapter, address):
    return Receipt("m", "c", adapter.parse_target(address), (ReceiptPart("1"),), 0)


async def get_failure(operation):
    with pytest.raises(PlatformError) as caught:
        await operation
    return caught.value.failure


@pytest.mark.parametrize("grants_tokens", [True, False])
async def test_foreign_rejection_is_outage_and_not_posted(channel, proxy, grants_tokens):
    proxy.grants_tokens = grants_tokens
    for proxy.status in NOT_POSTED_STATUSES:
        for proxy.page in PAGES:
            failure = await get_failure(channel[0].send(create_call(*channel)))
            outcome = failure.kind, failure.outage, failure.not_posted, failure.counts_as_attempt
            assert outcome == ("transient", True, True, False), (proxy.page, failure)
            assert f"HTTP {proxy.status}" in failure.detail


async def test_foreign_response_after_forwarding_has_unknown_outcome(channel, proxy):
    for proxy.status, proxy.page in [(200, PAGES[0]), (200, PAGES[1]), *((s, PAGES[0]) for s in UNKNOWN_STATUSES)]:
        call = create_call(*channel)
        failure = await get_failure(channel[0].send(call))
        # An adapter that reads before it posts has not written the message yet.
        assert (failure.outage, failure.is_ambiguous) == (True, call.written), failure


async def test_foreign_response_proves_neither_deletion_nor_absence(channel, proxy):
    adapter, _ = channel
    for proxy.status in 200, 403, 404, 405, 500:
        assert (await get_failure(adapter.send(create_call(*channel)))).outage
        if adapter.capabilities.delete:
            assert (await get_failure(adapter.delete(create_call(*channel), ReceiptPart("1")))).outage
        if adapter.capabilities.probes_ids:
            assert (await get_failure(adapter.check_reconciliation(create_receipt(*channel)))).outage
        elif adapter.capabilities.reconcile:
            assert (await get_failure(adapter.reconcile(create_call(*channel)))).outage


@pytest.mark.parametrize("body", [{"form": {"f": Upload("f", b"x")}}, {"data": b"x"}, {"json": "x" * 70_000}])
async def test_proxy_size_limit_fails_only_large_request(proxy, body):
    proxy.status, http = 413, Http(Secrets())
    failure = await get_failure(http.request("POST", proxy.url, **body))
    await http.close()
    assert (failure.kind, failure.not_posted, failure.outage) == ("invalid_payload", True, False)


async def test_rejection_while_other_calls_succeed_counts_as_attempt(proxy):
    adapter = Telegram(f"1:{KEY}", proxy.url)

    async def send_rejected():
        proxy.status = 403
        return await get_failure(adapter.send(create_call(adapter, "7", "rejected")))

    first, second = await send_rejected(), await send_rejected()
    proxy.status = None
    await adapter.send(create_call(adapter, "8", "accepted"))
    third = await send_rejected()
    await adapter.close()
    assert [failure.counts_as_attempt for failure in (first, second, third)] == [False, False, True]


async def test_downloaded_file_can_be_html(proxy):
    proxy.status, http = 200, Http(Secrets())
    assert await http.download(proxy.url) == PAGES[0][1].encode()
    await http.close()


async def test_backlog_survives_proxy_404(proxy, sqlite_url):
    adapter = Telegram(f"1:{KEY}", proxy.url, max_attempts=1, backoff=0.01, rate_limit=False)
    async with Messages(sqlite_url, {"c": adapter}) as messages:
        ids = [(await messages.enqueue(f"c:{chat_id}", "hi")).id for chat_id in range(1, 6)]

        async def has_probed():
            return proxy.request_count > len(ids) + 1

        await wait_until(has_probed)
        proxy.status = None
        await messages.until_idle()
        assert [(await messages.state.get(id)).status for id in ids] == ["sent"] * len(ids)
