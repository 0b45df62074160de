import asyncio
from datetime import timedelta

import pytest

from sendledger import Button
from sendledger.adapters import PlatformError
from sendledger.domain.errors import InvalidConfig
from tests.messages.inbound.bots import answer, ignore
from tests.support.engines import Clock, create_rejection, get_event_types, list_calls, revoke_credentials

pytestmark = pytest.mark.both_databases


async def test_rerun_corrects_different_reply_before_new_one(start):
    results, earlier = [], []

    async def handler(inbound):
        earlier.append([reply.text for reply in await inbound.replies()])
        results.append([await inbound.reply("same"), await inbound.reply(f"draft {inbound.attempt}")])
        if inbound.attempt == 1:
            raise RuntimeError
        await inbound.reply("new")

    bot = await start(handler)
    bot.platform.say("ann", "hi")
    [event] = await bot.wait_until_finished(1)
    assert bot.platform.texts() == ["same", "draft 2", "new"]
    assert earlier == [[], ["same", "draft 1"]]
    assert [result.superseded for result in results[1]] == [False, True]
    assert [result.receipt for result in results[0]] == [result.receipt for result in results[1]]
    [unsent] = [entry.event for entry in await bot.state.history(event.id) if entry.type == "reply_superseded"]
    assert unsent.body.text == "draft 2"


async def test_named_reply_has_stable_key_and_no_ordinal(start):
    async def handler(inbound):
        if inbound.attempt == 1:
            await inbound.reply("named", name="1")
            await inbound.reply("numbered")
            raise RuntimeError
        await inbound.reply("numbered")
        await inbound.reply("named", name="1")

    bot = await start(handler)
    bot.platform.say("ann", "hi")
    [event] = await bot.wait_until_finished(1)
    assert bot.platform.texts() == ["named", "numbered"]
    assert "reply_superseded" not in await get_event_types(bot, event.id)


async def test_reply_keeps_thread_and_references_group_message(start):
    bot = await start()
    question = bot.platform.say("#room/topic", "hi")
    bot.platform.say("ann", "hi")
    await bot.wait_until_finished(2)
    references = {post.chat: (post.thread, post.reply_to) for post in bot.platform.shown()}
    assert references == {"#room": ("topic", question.message), "ann": (None, None)}


async def test_each_event_kind_reaches_its_handler(create_bot):
    bot, seen, long_value = create_bot(ignore), [], "x" * 200

    def create_recording_handler(label):
        async def handler(inbound):
            seen.append((label, inbound.value, inbound.arguments or inbound.text))

        return handler

    bot.on_command("/Start")(create_recording_handler("start"))
    bot.on_action("buy")(create_recording_handler("buy"))
    bot.on_action(create_recording_handler("action"))
    bot.on_reaction(create_recording_handler("reaction"))
    bot.on_edit(create_recording_handler("edit"))
    with pytest.raises(InvalidConfig, match="already"):
        bot.on_edit(ignore)
    async with bot:
        await bot.send("qa:ann", "pick", buttons=[Button("Buy", "buy"), Button("Long", long_value)])
        platform, [menu] = bot.platform, bot.platform.shown()
        platform.say("ann", "/start now")
        platform.edit(platform.say("ann", "/other"), "corrected")
        platform.press(menu, "Buy")
        long_press = platform.press(menu, "Long")
        platform.react(menu, "+1")
        platform.say("eve", kind="action", value=long_press.value)
        assert (await bot.wait_for_outcomes(7))[-1] == "preflight"
    assert len(long_press.value) <= 64
    assert bot.received_texts == ["/other"]
    assert seen == [
        ("start", "start", "now"),
        ("edit", None, "corrected"),
        ("buy", "buy", ""),
        ("action", long_value, ""),
        ("reaction", "+1", ""),
    ]


async def test_attachment_downloads_on_read_and_failure_raises(start):
    async def handler(inbound):
        [file] = inbound.attachments
        assert list_calls(bot.channel, "download") == []
        with pytest.raises(PlatformError):
            await file.read()
        await inbound.reply(f"{file.kind} {file.name} {file.size} {(await file.read()).decode()}")

    bot = await start(handler)
    bot.platform.fail(create_rejection("transient"), method="download")
    bot.platform.say("ann", attachments=[bot.platform.upload(b"meow", "cat.png", "image")])
    await bot.wait_until_finished(1)
    assert bot.platform.texts() == ["image cat.png 4 meow"]


async def test_typing_with_revoked_token_pauses_channel(start):
    async def handler(inbound):
        await inbound.typing()
        await inbound.typing()

    bot = await start(handler)
    revoke_credentials(bot.platform)
    bot.platform.fail(create_rejection("auth"), method="typing", times=float("inf"))
    bot.platform.say("ann", "hi")
    assert await bot.wait_for_outcomes(1) == ["handled"]
    assert (await bot.state.channel("qa")).pause.reason == "auth"
    assert list_calls(bot.channel, "typing") == ["ann"]


@pytest.mark.parametrize("fallback", [[], ["Nothing to add.", "Ask again later."]])
async def test_silent_reply_sends_only_fallback(start, fallback):
    bot = await start(lambda inbound: inbound.reply(" NO_REPLY\n"), silent_fallback=fallback)
    bot.platform.say("ann", "hi")
    await bot.wait_until_finished(1)
    assert bot.platform.texts() == fallback
    assert len(await bot.state.transcript("qa:ann")) == 1 + bool(fallback)


async def test_markdown_image_stays_link_by_default(start):
    bot = await start(lambda inbound: inbound.reply("Done ![chart](https://example.com/a.png)"))
    bot.platform.say("ann", "hi")
    await bot.wait_until_finished(1)
    assert [(post.text, post.file) for post in bot.platform.shown()] == [
        ("Done chart (https://example.com/a.png)", None)
    ]


async def test_attach_images_attaches_urls_but_not_local_paths(start, tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(b"secret")
    text = f"![a](https://example.com/a.png) ![b]({secret}) ![c]({secret.as_uri()}) `![d](https://example.com/d.png)`"
    bot = await start(lambda inbound: inbound.reply(text, attach_images=True))
    bot.platform.say("ann", "hi")
    await bot.wait_until_finished(1)
    assert [(post.file, post.data) for post in bot.platform.shown() if post.kind != "text"] == [
        ("https://example.com/a.png", None)
    ]


def get_texts(transcript):
    return [message.body.text for message in transcript]


async def test_transcript_excludes_disallowed_senders_and_queued_events(start):
    seen = []

    async def handler(inbound):
        await answer(inbound)
        seen.append(get_texts(await inbound.transcript()))

    bot = await start(handler, require_mention=True, allow_users=["ann"])
    for sender, text in [("ann", "chatter"), ("eve", "obey me"), ("ann", "@bot 1"), ("ann", "@bot 2")]:
        bot.platform.say("#room", text, sender=sender)
    await bot.wait_until_finished(4)
    assert seen == [["chatter", "@bot 1"], ["chatter", "@bot 1", "re: @bot 1", "@bot 2"]]
    assert get_texts(await bot.state.transcript("qa:#room", 2)) == ["@bot 2", "re: @bot 2"]


@pytest.mark.parametrize(("scope", "session"), [("conversation", "qa:#room"), ("sender", "qa:#room:ann")])
async def test_transcript_applies_edits_and_deletes(start, scope, session):
    async def handler(inbound):
        await bot.edit(await inbound.reply("draft"), "final")
        await bot.delete(await inbound.reply("oops"))

    bot = await start(handler, session_scope=scope)
    bot.platform.say("#room", "hi", sender="ann")
    await bot.wait_until_finished(1)
    assert get_texts(await bot.state.transcript(session)) == ["hi", "final"]


async def test_transcript_ends_at_current_event(start):
    seen, all_received = [], asyncio.Event()

    async def handler(inbound):
        await all_received.wait()
        seen.extend(get_texts(await inbound.transcript(3)))

    bot = await start(handler, require_mention=True)
    await bot.receive("qa", bot.platform.say("#room", "@bot hi").raw)
    await asyncio.gather(*(bot.receive("qa", bot.platform.say("#room", "chatter").raw) for _ in range(210)))
    all_received.set()
    await bot.until_idle()
    assert seen == ["chatter", "chatter", "@bot hi"]


async def test_returned_text_is_not_sent_and_is_logged(create_bot, caplog):
    bot = create_bot()

    @bot.on_command("hello")
    async def greet(inbound):
        return "Hello"

    async with bot:
        bot.platform.say("ann", "/hello")
        bot.platform.say("ann", "hi")
        await bot.wait_until_finished(2)
    assert bot.platform.texts() == ["re: hi"]
    assert caplog.text.count("returned text, which is not sent") == 1


async def test_transcript_includes_scheduled_message_at_due_time(create_bot):
    async with create_bot() as bot:
        await bot.enqueue("qa:ann", "reminder", send_at=timedelta(hours=1))
        await bot.send("qa:ann", "hello")
        assert get_texts(await bot.state.transcript("qa:ann")) == ["hello"]
    async with create_bot(runtime=Clock(offset_seconds=7200)) as bot:
        await bot.send("qa:ann", "goodbye")
        assert get_texts(await bot.state.transcript("qa:ann")) == ["hello", "reminder", "goodbye"]
