"""Bots, scenarios and assertions that the replay tests share."""

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from sendledger.testkit import replay


def create_bot(handler, **options):
    """`handler` takes the event and the `Messages` object."""
    messages = Messages("sqlite:///unused.db", {"tg": Telegram("1:a", **options)})

    async def handle(inbound):
        await handler(inbound, messages)

    messages.on_message(handle)
    messages.on_action(handle)

    @messages.on_command("stop", bypass_queue=True)
    async def stop(inbound):
        await inbound.reply(f"Stopped {await inbound.cancel_running()}")

    return messages


def list_changes(result):
    return [(difference.address, difference.recorded, difference.replayed) for difference in result.differences]


def assert_same(messages, path, turn_count, **options):
    result = replay(messages, path, **options)
    assert (result.differences, result.turn_count, result.skipped) == ([], turn_count, {})
    return result


def say_all(*texts):
    return lambda sandbox: [sandbox.say("tg:1", text) for text in texts]


def press_last(sandbox, chat, label):
    sandbox.platform.press([message for message in sandbox.platform.shown(chat) if message.buttons][-1], label)
    sandbox.settle()


async def echo(inbound, _):
    await inbound.reply(inbound.text)


async def quote_transcript(inbound, _):
    if inbound.text == "new":
        await inbound.reset_session()
    await inbound.reply(str([entry.body.text[:5] for entry in await inbound.transcript()]), plain=True)
