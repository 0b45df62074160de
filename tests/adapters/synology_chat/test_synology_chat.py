"""Synology Chat against a fake NAS, as a bot and as a channel's pair of webhooks."""

import ssl
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sendledger import InvalidConfig, escape
from sendledger.adapters import PlatformError
from sendledger.adapters.synology_chat import SynologyChat
from sendledger.testkit.contract import AdapterContract
from tests.adapters.synology_chat.fake_server import (
    OUTGOING,
    TOKENS,
    NasServer,
    build_error,
    build_integration_url,
    build_webhook_request,
)
from tests.support.webhook_client import PUBLIC_URL, FakeServerMixin


class BotHarness(FakeServerMixin):
    server_class, method, settings = NasServer, "chatbot", {"webhook_token": OUTGOING}
    sample = SynologyChat(build_integration_url("http://127.0.0.1", method), **settings)
    address = sender = "5"
    secrets, signs_body, crowd_ping = (TOKENS[method], OUTGOING), False, "@channel"

    def adapter(self, **options):
        return SynologyChat(
            build_integration_url(self.server.url, self.method), public_url=PUBLIC_URL, **self.settings, **options
        )

    async def refuse(self):
        self.server.fail(200, build_error(401))

    async def say(self, text):
        self.server.message_count += 1
        return build_webhook_request(post_id=self.server.message_count, user_id=self.sender, text=text, channel_id=3)

    def forge(self, request):
        return [request._replace(body=request.body.replace(OUTGOING.encode(), guess)) for guess in (b"", b"guess")]


class TestBot(BotHarness, AdapterContract):
    pass


class TestChannel(BotHarness, AdapterContract):
    method, settings = "incoming", {"webhook_token": OUTGOING, "channel_id": 3}
    sample = SynologyChat(build_integration_url("http://127.0.0.1", method), **settings)
    address, receiving_only, secrets = "channel", True, (TOKENS[method], OUTGOING)

    async def echo(self, message):
        return build_webhook_request(post_id=999, user_id=12, text=message.text, channel_id=3)


@pytest.fixture
async def harness():
    async with (harness := BotHarness()).platform():
        yield harness


@pytest.mark.parametrize(
    ("code", "expected"), [(411, ("rate_limit", True)), (404, ("auth", True)), (117, ("unknown", False))]
)
async def test_error_code_classification(harness, sqlite_url, code, expected):
    harness.server.fail(200, build_error(code))
    assert await harness.get_first_failure(sqlite_url) == expected


async def test_only_markdown_links_become_links(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        await messages.send("bot:5", "[bill](https://shop.invalid/1)")
        await messages.send("bot:5", "<https://shop.invalid/1|bill>", plain=True)
    link, literal = harness.server.posted
    assert link.native["text"] == "<https://shop.invalid/1|bill>" == literal.text.replace("\u2060", "")


async def test_native_link_passes_through_unless_escaped(harness, sqlite_url):
    link = "<https://shop.invalid/1|bill>"
    async with harness.engine(sqlite_url) as messages:
        for text in link, escape(link):
            await messages.send("bot:5", text)
    assert [message.text.replace("\u2060", "") for message in harness.server.posted] == ["bill", link]


async def test_inbound_file_is_downloaded_and_error_body_is_not_content(harness):
    adapter = harness.adapter()
    available, missing = (
        adapter.receiver.translate({"post_id": id, "user_id": "5", "file_name": "a.pdf"})[0] for id in "12"
    )
    assert (available.kind, await adapter.receiver.download(*available.body.attachments)) == ("message", b"%PDF")
    with pytest.raises(PlatformError, match="error 120"):
        await adapter.receiver.download(*missing.body.attachments)
    await adapter.close()


def test_receiver_filters_and_maps_user_ids():
    post = {"post_id": "1", "user_id": "8", "text": "hi", "channel_id": "4"}
    assert TestChannel.sample.receiver.translate(post)[0].rejection_reason == "it was posted in another channel"
    bot = SynologyChat("http://127.0.0.1", "t", bot=True, webhook_token="w", user_ids={"8": 5}, ignore_users=[9])
    assert bot.receiver.translate(post)[0].target.id == "5"
    assert (bot.get_direct_target("8").id, TestChannel.sample.get_direct_target("8")) == ("5", None)
    assert bot.receiver.translate(post | {"user_id": "9"})[0].rejection_reason


def test_webhook_requires_token():
    with pytest.raises(InvalidConfig, match="webhook_token"):
        SynologyChat("http://127.0.0.1", "t", channel_id=3)


async def test_self_signed_certificate_requires_ca_file(tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=nas"
    arguments = [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert", tmp_path / "key")

    async def handle_request(request):
        return web.json_response({"success": True})

    await (server := RawTestServer(handle_request)).start_server(ssl=tls)
    url = str(server.make_url(""))
    default_adapter, ca_adapter = (
        SynologyChat(url, "secret"),
        SynologyChat(url, "secret", ca_file=str(tmp_path / "cert")),
    )
    with pytest.raises(PlatformError, match="ertificate"):
        await default_adapter.check()
    assert "is reachable" in await ca_adapter.check()
    for resource in default_adapter, ca_adapter, server:
        await resource.close()


def test_a_string_is_rejected_for_ignore_users():
    with pytest.raises(InvalidConfig, match="ignore_users must be a list of user ids, got '12'"):
        SynologyChat("http://127.0.0.1", "t", bot=True, webhook_token="w", ignore_users="12")
