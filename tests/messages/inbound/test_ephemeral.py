"""Ephemeral replies, and their fallback to a direct chat."""

import asyncio

import pytest

from sendledger import InvalidMessage, Messages
from sendledger.adapters.qa import QA


def start_bot(sandbox, handler, **settings):
    sandbox.start(lambda messages: messages.on_message(handler), **settings)


def list_posts(sandbox):
    return [(post.chat, post.visible_to, post.text) for post in sandbox.platform.shown()]


def list_methods(sandbox):
    return [method for method, _ in sandbox.platform.calls if method not in ("poll", "typing", "probe")]


async def reply_privately(inbound):
    await inbound.reply("secret", ephemeral=True)


@pytest.mark.parametrize(
    ("chat", "has_ephemeral", "expected"),
    [("#room", True, ("#room", "ada")), ("ada", True, ("ada", None)), ("#room/plans", False, ("ada", None))],
)
def test_reply_reaches_only_the_sender_once(sandbox, chat, has_ephemeral, expected):
    async def handle(inbound):
        await reply_privately(inbound)
        assert inbound.attempt == 2

    start_bot(sandbox, handle, ephemeral=has_ephemeral, anchored=True)
    sandbox.say(chat, "hi", sender="ada")
    assert list_posts(sandbox) == [(*expected, "secret")]
    [post] = sandbox.platform.shown()
    assert post.thread is None
    assert bool(post.reply_to) == (post.chat == "#room")


def test_channel_with_no_private_route_rejects_the_message(sandbox, monkeypatch):
    monkeypatch.setattr(QA, "get_direct_target", lambda self, user_id: None)
    sandbox.start(ephemeral=False)
    for address in ("qa:#room", "qa:bob"):
        with pytest.raises(InvalidMessage, match="only to 'ada'"):
            sandbox.run(lambda messages, address=address: messages.send(address, "secret", visible_to="ada"))
    assert list_posts(sandbox) == []


def test_stream_has_no_preview_and_reuses_no_status_line(sandbox):
    async def handle(inbound):
        await inbound.progress("Working")
        async with inbound.live(ephemeral=True) as live:
            await live.append("secret\n\n")
            await inbound.ask_text("Continue?", timeout=5)
        await inbound.reply("Done")

    start_bot(sandbox, handle)
    sandbox.say("#room", "hi", sender="ada")
    sandbox.advance(70)
    assert list_posts(sandbox) == [("#room", None, "Continue?"), ("#room", "ada", "secret"), ("#room", None, "Done")]


def test_rerun_does_not_edit_private_text_into_a_public_reply(sandbox):
    async def handle(inbound):
        await inbound.reply(f"attempt {inbound.attempt}", ephemeral=inbound.attempt == 2)
        assert inbound.attempt == 2

    start_bot(sandbox, handle)
    sandbox.say("#room", "hi", sender="ada")
    assert list_posts(sandbox) == [("#room", None, "attempt 1"), ("#room", "ada", "attempt 2")]


def test_visibility_cannot_change_afterwards(sandbox):
    async def finish_privately(messages):
        async with messages.live("qa:#room") as live:
            await live.finish("secret", visible_to="ada")

    sandbox.start()
    public = sandbox.run(lambda messages: messages.send("qa:#room", "Hello"))
    private = sandbox.run(lambda messages: messages.send("qa:#room", "secret", visible_to="ada"))
    for work, error in [
        (lambda messages: messages.edit(private, "other secret"), "is ephemeral"),
        (lambda messages: messages.edit(private.receipt, "other secret"), "is ephemeral"),
        (lambda messages: messages.edit(public, "secret", visible_to="ada"), "visible_to"),
        (lambda messages: messages.send("qa:#room", "secret", visible_to="ada", anchored=True), "anchored"),
        (finish_privately, "visible_to"),
    ]:
        with pytest.raises(InvalidMessage, match=error):
            sandbox.run(work)
    assert list_posts(sandbox) == [("#room", None, "Hello"), ("#room", "ada", "secret")]


def test_unknown_outcome_is_not_searched_for_in_the_history(sandbox):
    start_bot(sandbox, reply_privately, on_unknown="resend")
    sandbox.platform.lose_answer()
    sandbox.say("#room", "hi", sender="ada")
    assert list_methods(sandbox) == ["send", "send"]
    assert {post.visible_to for post in sandbox.platform.shown()} == {"ada"}


@pytest.mark.parametrize("has_ephemeral", [True, False])
def test_transcript_of_another_member_omits_the_reply(sandbox, has_ephemeral):
    transcripts = {}

    async def handle(inbound):
        if inbound.text == "hi":
            await reply_privately(inbound)
        transcripts[inbound.sender.id] = [message.body.text for message in await inbound.transcript()]

    def setup(messages):
        messages.on_message(handle)
        messages.route(lambda arrival: "team")

    sandbox.start(setup, ephemeral=has_ephemeral)
    for sender, text in [("ada", "hi"), ("bob", "what?"), ("ada", "again")]:
        sandbox.say("#room", text, sender=sender)
    assert transcripts["bob"] == ["hi", "what?"]
    assert ("secret" in transcripts["ada"]) == has_ephemeral


@pytest.mark.parametrize("has_ephemeral", [True, False])
def test_repeated_question_does_not_show_an_ephemeral_stream(sandbox, has_ephemeral):
    async def handle(inbound):
        async with inbound.live(ephemeral=True) as live:
            await live.append(f"secret {inbound.attempt}")
            await inbound.ask("Continue?")

    start_bot(sandbox, handle, ephemeral=has_ephemeral)
    sandbox.say("#room", "hi", sender="ada")
    sandbox.crash()
    question = sandbox.platform.shown("#room")[-1]
    sandbox.platform.press(question, question.buttons[0][0].label, sender="ada")
    sandbox.settle()
    public_texts = [post.text for post in sandbox.platform.shown("#room") if post.visible_to is None]
    assert public_texts
    assert not any("secret" in text for text in public_texts)


@pytest.mark.parametrize("mode", ["block", "partial", "off"])
@pytest.mark.parametrize("has_ephemeral", [True, False])
def test_blocks_and_interrupted_streams_stay_private(sandbox, mode, has_ephemeral):
    async def handle(inbound):
        async with inbound.live(ephemeral=True, mode=mode) as live:
            await live.append(f"{'secret ' * 300}\n\n" * 3)
            await inbound.progress("secret status")
            await asyncio.sleep(5)
            assert inbound.attempt == 2

    start_bot(sandbox, handle, ephemeral=has_ephemeral)
    sandbox.say("#room", "hi", sender="ada")
    expected = ("#room", "ada") if has_ephemeral else ("ada", None)
    assert {(chat, viewer) for chat, viewer, _ in list_posts(sandbox)} == {expected}


async def test_unrecorded_message_cannot_be_edited(tmp_path):
    async with Messages(f"sqlite:///{tmp_path}/ledger.db", {"qa": QA()}, durability="disabled") as messages:
        sent = await messages.send("qa:#room", "secret", visible_to="ada")
        for reference in (sent, sent.receipt):
            with pytest.raises(InvalidMessage, match="is ephemeral"):
                await messages.edit(reference, "secret " * 1000)
            with pytest.raises(InvalidMessage, match="is ephemeral"):
                await messages.add_reaction(reference, "👍")
