"""Zalo against a fake Bot API server."""

import pytest

from sendledger import InvalidConfig, InvalidMessage, Messages
from sendledger.adapters.zalo import Zalo
from sendledger.testkit.contract import AdapterContract
from tests.adapters.zalo.fake_server import (
    CHAT,
    SECRET,
    TOKEN,
    ZaloServer,
    build_error,
    build_update,
    build_webhook_request,
)
from tests.support.wait import wait_until
from tests.support.webhook_client import PUBLIC_URL, FakeServerMixin, ignore


class ZaloHarness(FakeServerMixin):
    server_class = ZaloServer
    sample = Zalo(TOKEN, "http://127.0.0.1", webhook_secret=SECRET)
    address = sender = CHAT
    secrets, signs_body = (TOKEN, SECRET), False

    def adapter(self, **options):
        return Zalo(TOKEN, self.server.url, webhook_secret=SECRET, public_url=PUBLIC_URL, **options)

    async def refuse(self):
        self.server.fail(200, build_error(404))

    async def say(self, text):
        self.server.message_count += 1
        return build_webhook_request(
            build_update(f"in{self.server.message_count}", {"id": CHAT, "display_name": "Ada"}, text=text)
        )

    async def echo(self, message):
        return build_webhook_request(build_update(message.id, {"id": "4711", "is_bot": True}, text=message.text))


class TestContract(ZaloHarness, AdapterContract):
    pass


@pytest.fixture
async def harness():
    async with (harness := ZaloHarness()).platform():
        yield harness


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (401, ("auth", True)),
        (429, ("rate_limit", True)),
        (403, ("permission", False)),
        (408, ("transient", False)),
        (-1, ("unknown", False)),
    ],
)
async def test_error_code_classification(harness, sqlite_url, code, expected):
    harness.server.fail(200, build_error(code))
    assert await harness.get_first_failure(sqlite_url) == expected


async def test_webhook_is_registered_and_accepts_test_request(harness, sqlite_url):
    async with harness.engine(sqlite_url, ignore, webhook_url=f"{PUBLIC_URL}/webhooks/bot"):
        [call] = await wait_until(lambda: [call for call in harness.server.calls("set_webhook") if call.status])
        await harness.push(build_webhook_request({}))
    assert call.fields == {"url": f"{PUBLIC_URL}/webhooks/bot", "secret_token": SECRET}


def test_wrapped_update_with_legacy_photo_field_is_translated():
    wrapped = {
        "ok": True,
        "result": build_update("1", {"id": CHAT}, photo="https://files.invalid/a.jpg", caption="look"),
    }
    [incoming] = ZaloHarness.sample.receiver.translate(wrapped)
    assert (incoming.body.text, incoming.body.attachments[0].url) == ("look", "https://files.invalid/a.jpg")


def test_webhook_requires_secret():
    with pytest.raises(InvalidConfig, match="webhook_secret"):
        Zalo(TOKEN, webhook_url=PUBLIC_URL)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"sticker": "0e07", "url": "https://files.invalid/s.png"}, ("message", "[Sticker]")),
        ({"text": "Read", "url": "https://a.invalid"}, ("message", "Read\nhttps://a.invalid")),
        ({}, ("other", "")),
    ],
)
def test_sticker_and_link_are_text(content, expected):
    [incoming] = ZaloHarness.sample.receiver.translate(build_update("1", {"id": CHAT}, **content))
    assert (incoming.kind, incoming.body.text) == expected


@pytest.mark.parametrize("chat_id", [CHAT, "zgr-1a2b"])
async def test_group_id_is_rejected_as_viewer(sqlite_url, chat_id):
    async with ZaloServer() as server, Messages(sqlite_url, {"zalo": Zalo(TOKEN, server.url)}) as messages:
        with pytest.raises(InvalidMessage, match="only to 'zgr-1a2b'"):
            await messages.send(f"zalo:{chat_id}", "secret", visible_to="zgr-1a2b")
