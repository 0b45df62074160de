"""Sends, edits and live messages, checked against Synapse's history."""

from sendledger import File, escape, mention
from sendledger.adapters.matrix import api
from sendledger.domain.relation import Reply
from tests.adapters.matrix.bots import create_engine
from tests.support.synapse import SYNAPSE_XDIST_GROUP
from tests.support.wait import wait_until

pytestmark = SYNAPSE_XDIST_GROUP


async def wait_for_texts(reader, room, author, *texts):
    async def has_expected_texts():
        return await reader.texts(room, author) == list(texts)

    await wait_until(has_expected_texts)


async def test_markdown_is_sent_as_html_and_plain_text(database_url, ada, bot, room):
    async with create_engine(database_url, bot) as messages:
        await messages.send(f"mx:{room}", "**Hi** <b> @room")
        await messages.send(f"mx:{room}", f"Ask {ada.id}.", mentions=True)
    styled, bare = (await ada.shown(room, bot)).values()
    assert (styled["body"], styled["formatted_body"]) == ("Hi <b> @room", "<strong>Hi</strong> &lt;b&gt; @room")
    assert (styled["m.mentions"], bare["m.mentions"]) == ({}, {"user_ids": [ada.id]})
    assert "formatted_body" not in bare


async def test_mention_notifies_only_that_user(database_url, ada, bot, room):
    url = f"https://matrix.to/#/{ada.id}"
    texts = [f"{mention(ada.id, 'Ada')} @room {bot.id}", f"[Ada]({url})"]
    silent_texts = [escape(f"[Ada]({url}) {mention(ada.id)}"), f"<{url}>", f"`{mention(ada.id)}`", mention("7", "Ada")]
    async with create_engine(database_url, bot) as messages:
        for text in texts + silent_texts:
            await messages.send(f"mx:{room}", text)
    shown = await ada.shown(room, bot)
    assert [content["m.mentions"] for content in shown.values()] == [{"user_ids": [ada.id]}] * 2 + [{}] * 4
    assert next(iter(shown.values()))["formatted_body"].startswith(f'<a href="{url}">Ada</a>')
    notifications = (await ada.call("GET", "notifications", only="highlight"))["notifications"]
    assert {item["event"]["event_id"] for item in notifications} == set(list(shown)[:2])


async def test_spoiler_is_not_in_plain_body(database_url, ada, bot, room):
    async with create_engine(database_url, bot) as messages:
        await messages.send(f"mx:{room}", "It was ||the **butler**||.")
    (content,) = (await ada.shown(room, bot)).values()
    assert content["body"] == "It was [Spoiler]."
    assert content["formatted_body"] == "It was <span data-mx-spoiler>the <strong>butler</strong></span>."


async def test_removal_pages_past_other_users_reactions(database_url, ada, bot, room, monkeypatch):
    monkeypatch.setattr(api, "PAGE_SIZE", 1)
    event_id = await ada.say(room, "Question")
    async with create_engine(database_url, bot) as messages:
        for emoji in "❤️", "👍":
            await messages.add_reaction(f"mx:{room}", emoji, platform_id=event_id)
        relation = {"rel_type": "m.annotation", "event_id": event_id, "key": "❤️"}
        await ada.post(room, {"m.relates_to": relation}, "m.reaction")
        await messages.remove_reaction(f"mx:{room}", "❤", platform_id=event_id)
        unknown = await messages.remove_reaction(f"mx:{room}", "👍", platform_id="$" + "a" * 43)
    assert [await ada.list_reactions(room, user) for user in (bot, ada)] == [[(event_id, "👍")], [(event_id, "❤️")]]
    assert unknown.status == "sent"


async def test_live_message_is_finalized_by_edit(database_url, ada, bot, room):
    async with create_engine(database_url, bot) as messages, messages.live(f"mx:{room}") as live:
        await live.append("**One")
        await wait_for_texts(ada, room, bot, "One")
        (preview,) = await ada.shown(room, bot)
        await live.append(" two**")
        await wait_for_texts(ada, room, bot, "One two")
        await live.append(" three")
        result = await live.finish()
    assert await ada.texts(room, bot) == ["One two three"]
    assert list(await ada.shown(room, bot)) == [preview] == [result.receipt.primary_id]
    assert [event["content"]["m.mentions"] for event in await ada.history(room, bot)] == [{}] * 3


async def test_incompatible_preview_is_redacted_after_final(database_url, ada, bot, room):
    async with create_engine(database_url, bot) as messages:
        async with messages.live(f"mx:{room}") as live:
            await live.append("Drawing")
            await wait_for_texts(ada, room, bot, "Drawing")
            await live.attach(File(b"chart", "chart.png"))
            await live.finish("Here it is")
        await wait_for_texts(ada, room, bot, "Here it is")
    preview, *_, final = await ada.history(room, bot)
    assert final["content"]["msgtype"] == "m.image"
    assert preview["unsigned"]["redacted_because"]["origin_server_ts"] >= final["origin_server_ts"]


async def test_final_is_new_event_if_preview_was_redacted(database_url, ada, bot, room):
    async with create_engine(database_url, bot) as messages, messages.live(f"mx:{room}") as live:
        await live.append("Draft")
        await wait_for_texts(ada, room, bot, "Draft")
        await ada.redact(room, *await ada.shown(room, bot))
        await live.finish("Final")
    assert await ada.texts(room, bot) == ["Final"]


async def test_caption_edit_keeps_file_and_thread(database_url, ada, bot, room):
    root = await ada.say(room, "Topic")
    async with create_engine(database_url, bot) as messages:
        sent = await messages.send(f"mx:{room}/{root}", "Old", attachments=[File(b"rows", "a.csv")])
        await messages.edit(sent, "New")
    (shown,) = (await ada.shown(room, bot)).values()
    assert (shown["body"], shown["filename"], shown["m.relates_to"]["event_id"]) == ("New", "a.csv", root)
    assert await ada.download(shown["url"]) == b"rows"


async def test_rejections_are_classified(database_url, ada, bot, room):
    async with create_engine(database_url, bot) as messages:
        outside = await messages.send(f"mx:{await ada.open_room()}", "Hello")
        no_thread = await messages.send(f"mx:{room}", "Hello", relation=Reply(thread="$" + "a" * 43))
    assert [(result.status, result.failure.kind) for result in (outside, no_thread)] == [
        ("failed", "permission"),
        ("failed", "not_found"),
    ]


async def test_revoked_token_pauses_channel(database_url, bot, room):
    async def get_pause():
        return (await messages.state.channel("mx")).pause

    async with create_engine(database_url, bot) as messages:
        assert await messages.channels["mx"].check() == f"{bot.id} (device {bot.device}, encryption off)"
        await bot.call("POST", "logout", body={})
        await messages.enqueue(f"mx:{room}", "Hello")
        assert (await wait_until(get_pause)).failure.kind == "auth"
        await wait_until(lambda: messages.state.list(status="pending"))
        assert await messages.state.counts() == {"pending": 1}
