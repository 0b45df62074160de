"""Channels that an application adds and removes in the sandbox."""

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.ports import allocate_port


def test_added_channel_is_simulated_and_survives_a_crash(sendledger_sandbox):
    api_url = f"http://127.0.0.1:{allocate_port()}"
    sandbox, messages = sendledger_sandbox, Messages("sqlite:///unused.db", {"admin": Telegram("1:a", api_url=api_url)})

    @messages.on_message
    async def answer(inbound):
        if inbound.text == "add":
            await messages.add_channel("tenant", Telegram("2:b", api_url=api_url))
        elif inbound.text == "remove":
            await messages.remove_channel("tenant")
        await inbound.reply(f"{inbound.channel}: {inbound.text}")

    sandbox.start(messages)
    sandbox.say("admin:1", "add")
    sandbox.say("tenant:5", "one")
    sandbox.crash()
    sandbox.say("tenant:5", "two")
    sandbox.say("admin:1", "remove")
    sandbox.crash()
    assert sandbox.platform.texts("tenant:5") == ["tenant: one", "tenant: two"]
    assert list(messages.channels) == ["admin"]
