"""Every built-in adapter, configured as on its page of the manual, and without credentials."""

import asyncio
import socket
from functools import partial

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from sendledger import File, InvalidMessage, Messages
from sendledger.adapters.registry import list_adapter_types
from sendledger.adapters.telegram import Telegram
from sendledger.testkit.sandbox.loader import load_with_placeholders
from sendledger.testkit.sandbox.sample_chats import find_sample_address
from tests.system.docs.pages import ROOT, list_code_blocks


@pytest.fixture(params=[name for name in list_adapter_types() if name != "qa"])
def messages(request, tmp_path, monkeypatch):
    blocks = list_code_blocks(ROOT / "docs" / "channels" / f"{request.param}.md")
    (path := tmp_path / "sendledger.toml").write_text(
        next(block.source for block in blocks if block.language == "toml")
    )
    if request.param == "google-chat":
        key = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        monkeypatch.setenv("GOOGLE_CHAT_PRIVATE_KEY", key.decode())
    monkeypatch.setenv("ZALO_CREDENTIALS", '{"imei": "1", "cookie": [], "userAgent": "test"}')
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: pytest.fail(f"connect{arguments}"))
    return load_with_placeholders(partial(Messages.from_config, path))[0]


async def generate_words():
    for word in ("**one**", " two", " three"):
        yield word
        await asyncio.sleep(3)


def test_channel_streams_asks_and_transfers_files(messages, sendledger_sandbox):
    [(name, adapter)] = messages.channels.items()
    sandbox, address = sendledger_sandbox, find_sample_address(name, adapter)
    platform, capabilities = sandbox.platform, adapter.capabilities

    @messages.on_message
    async def answer(inbound):
        await inbound.reply(generate_words())
        if await inbound.ask("Return it?"):
            data = await inbound.attachments[0].read()
            await inbound.reply(data.decode())
            if capabilities.upload and (adapter.options.public_url or not capabilities.served_media):
                await inbound.reply(attachments=[File(data, name="copy.txt")])

    sandbox.start(messages)
    assert messages.channels[name].capabilities == capabilities
    sandbox.say(address, "@bot hi", attachments=[platform.upload(b"content", "a.txt")])
    sandbox.crash()
    streamed, question, *rest = platform.shown(address)
    assert streamed.text == "one two three"
    if (last := [question, *rest][-1]).buttons:
        platform.press(last, "Yes")
        sandbox.settle()
    else:
        sandbox.say(address, "yes")

    assert "content" in platform.texts(address)
    if capabilities.upload and not capabilities.served_media:
        assert (platform.shown()[-1].file, platform.shown()[-1].data) == ("copy.txt", b"content")


def test_say_rejects_a_bridged_channel(sendledger_sandbox):
    messages = Messages("sqlite:///unused.db", {"tg": Telegram("1:a")})
    messages.bridge("tg")
    sendledger_sandbox.start(messages)
    with pytest.raises(InvalidMessage, match="the channel 'tg' has a bridge"):
        sendledger_sandbox.say("tg:1", "hi")
