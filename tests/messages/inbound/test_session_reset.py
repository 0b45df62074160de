"""`reset_session`, on virtual time."""

import asyncio
from contextlib import closing

import pytest

from sendledger import Button
from sendledger.messages.admin import transcripts
from sendledger.testkit import Sandbox


@pytest.fixture(params=[2, 200])
def sandbox(request, monkeypatch):
    monkeypatch.setattr(transcripts, "PAGE_SIZE", request.param)
    with closing(Sandbox()) as sandbox:
        yield sandbox


async def read_texts(inbound):
    return [message.body.text for message in await inbound.transcript()]


def read_session(sandbox):
    return [message.body.text for message in sandbox.run(lambda messages: messages.state.transcript("qa:ada"))]


@pytest.mark.parametrize("trigger", ["command", "button"])
def test_transcript_starts_after_the_reset_and_history_remains(sandbox, trigger):
    seen = []

    async def answer(inbound):
        seen.append(await read_texts(inbound))
        await inbound.reply(f"re: {inbound.text}", buttons=[[Button("New chat", "reset")]])

    async def reset(inbound):
        await inbound.reset_session()
        await inbound.reply("Reset")

    sandbox.start(lambda bot: (bot.on_message(answer), bot.on_command("reset")(reset), bot.on_action(reset)))
    sandbox.say("ada", "one")
    if trigger == "command":
        sandbox.say("ada", "/reset")
    else:
        sandbox.platform.press(sandbox.platform.shown()[0], "New chat")
    sandbox.say("ada", "two")
    sandbox.say("ada", "three")
    assert seen == [["one"], ["two"], ["two", "re: two", "three"]]
    assert read_session(sandbox) == ["two", "re: two", "three", "re: three"]
    assert len(sandbox.run(lambda messages: messages.state.list(to="qa:ada"))) == 8


def test_rerun_reads_the_same_transcripts_and_does_not_move_the_reset(sandbox):
    seen = []

    async def handler(inbound):
        if inbound.text == "new topic":
            before = await read_texts(inbound)
            await inbound.reset_session(keep_event=True)
            seen.append((before, await read_texts(inbound)))
            await asyncio.sleep(5)
        await inbound.reply(f"re: {inbound.text}")

    sandbox.start(lambda messages: messages.on_message(handler))
    sandbox.say("ada", "one")
    sandbox.platform.say("ada", "new topic")
    sandbox.platform.say("ada", "two")
    sandbox.advance(1)
    sandbox.crash()
    sandbox.settle()
    assert seen == [(["one", "re: one", "new topic"], ["new topic"])] * 2
    assert read_session(sandbox) == ["new topic", "re: new topic", "two", "re: two"]


def test_turn_from_before_the_reset_keeps_its_transcript_and_stays_out_of_later_ones(sandbox):
    seen = []

    async def handler(inbound):
        if inbound.text == "deploy":
            await inbound.ask("Sure?")
            seen.append(await read_texts(inbound))
        await inbound.reply(f"re: {inbound.text}")

    async def reset(inbound):
        await inbound.reset_session()

    sandbox.start(lambda bot: (bot.on_message(handler), bot.on_command("reset", bypass_queue=True)(reset)))
    for text in ("one", "deploy", "/reset", "yes", "two"):
        sandbox.say("ada", text)
    assert seen[0][:2] == ["one", "re: one"]
    assert read_session(sandbox) == ["two", "re: two"]
