import pytest

from sendledger import File, InvalidConfig, InvalidMessage, escape, mention
from sendledger.adapters import PlatformError
from sendledger.adapters.teams import Teams
from sendledger.testkit.contract.content_checks import PNG
from tests.adapters.teams.fake_server import ADA, APP, GROUP, PASSWORD, PERSONAL
from tests.support.wait import wait_until

TO = f"bot:{PERSONAL}"
CARD = {"attachments": [{"contentType": "application/vnd.microsoft.card.hero", "content": {"title": "Hi"}}]}


async def test_text_file_and_card_each_have_receipt_part(bot, server):
    messages = await bot(public_url="https://bot.invalid")
    files = [File(PNG, "dot.png"), File(b"%PDF", "report.pdf")]
    parts = (await messages.send(TO, "Results", attachments=files, native=CARD)).receipt.parts
    assert [part.kind for part in parts] == ["text", "media", "media", "card"]
    assert [part.platform_id for part in parts] == list(server.messages)
    assert server.get_texts()[2].startswith("[report.pdf](https://bot.invalid/media/bot/")


async def test_non_image_file_requires_public_url(bot):
    with pytest.raises(InvalidMessage, match="public_url"):
        await (await bot()).send(TO, attachments=[File(b"%PDF", "report.pdf")])


async def test_stream_sends_informative_then_text_then_final(bot, server):
    async with (await bot()).live(TO, mode="native") as live:
        await live.progress("Searching")
        await wait_until(lambda: server.get_texts() == ["Searching"])
        await live.append("Found three ")
        await wait_until(lambda: server.get_texts() == ["Found three"])
        await live.append("items.")
    frames = [request.fields["channelData"] for request in server.calls("post")]
    assert [(frame["streamType"], frame.get("streamSequence")) for frame in frames] == [
        ("informative", 1),
        ("streaming", 2),
        ("final", None),
    ]
    assert (server.get_texts(), server.streams, server.calls("put")) == (["Found three items."], {}, [])
    assert live.result.receipt.platform_ids == tuple(server.messages)


@pytest.mark.parametrize("scenario", ["timeout", "lost response", "rewritten", "buttons", "media"])
async def test_stream_ends_without_duplicate_text(bot, server, scenario):
    messages = await bot(timeout=0.5)
    async with messages.live(TO, mode="native", buttons=["OK"] * (scenario == "buttons")) as live:
        await live.append("One two ")
        await wait_until(server.get_texts)
        if scenario == "timeout":
            server.stream_error = "Content stream finished due to exceeded streaming time."
            server.streams.clear()
        elif scenario == "lost response":
            server.fail(drop=True, posted=True)
        elif scenario == "media":
            await live.attach(File(PNG, "dot.png"))
        final = "Three" if scenario == "rewritten" else "One two three"
        assert (await live.finish(final)).status == "sent"
    await messages.until_idle()
    assert (str(server.messages).count(final), len(server.messages)) == (1, 1 + (scenario == "media"))
    assert not server.streams


@pytest.mark.parametrize("to", [PERSONAL, GROUP])
async def test_preview_falls_back_to_edits(bot, server, to):
    server.stream_error = "Content stream is not allowed"
    async with (await bot()).live(f"bot:{to}", mode="native") as live:
        await live.append("One ")
        await wait_until(lambda: server.get_texts() == ["One"])
        await live.append("two")
    assert server.get_texts() == ["One two"]


async def test_block_mode_sends_each_block_once_without_edits(bot, server):
    async with (await bot(block_size=5)).live(TO, mode="block") as live:
        await live.append("First block.\n\nSecond")
        await wait_until(server.get_texts)
        await live.append(" block.")
    assert (server.get_texts(), server.calls("put")) == (["First block.", "Second block."], [])


async def test_edit_keeps_quote(bot, server):
    messages = await bot()
    await messages.edit(await messages.send(f"bot:{GROUP}", "One", reply_to="7"), "Two")
    assert server.get_texts() == ['<quoted messageId="7"/>\n\nTwo']


async def test_revoked_token_is_refreshed_and_unknown_chat_fails(bot, server):
    messages = await bot()
    assert (await messages.send("bot:a:gone", "One")).failure.kind == "not_found"
    server.tokens.clear()
    assert (await messages.send(TO, "Two")).status == "sent"
    assert (server.get_texts(), len(server.calls("token"))) == (["Two"], 2)


@pytest.mark.parametrize("status", [412, 502])
async def test_unknown_outcome_is_not_resent(bot, server, status):
    server.fail(status, posted=True)
    messages = await bot()
    assert (await messages.send(TO, "Once")).status == "unknown"
    assert server.get_texts() == ["Once"]


async def test_success_without_id_has_receipt(bot, server):
    server.fail(202, posted=True)
    result = await (await bot()).send(TO, "Once")
    assert (result.status, result.receipt.platform_ids) == ("sent", ())


async def test_wrong_password_fails_check_as_auth(server):
    adapter = server.adapter("wrong")
    with pytest.raises(PlatformError, match="auth: HTTP 400"):
        await adapter.check()
    await adapter.close()


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("sendledger.adapters.support.settings.find_spec", lambda name: None)
    with pytest.raises(InvalidConfig, match=r"sendledger\[teams\]"):
        Teams(APP, PASSWORD)


async def test_ephemeral_message_reaches_only_its_viewers_personal_chat(bot, server):
    messages = await bot()
    results = [await messages.send(TO, "Secret", visible_to=user_id) for user_id in (ADA, "29:bob", "..")]
    assert ([result.status for result in results], server.get_texts()) == (["sent", "failed", "failed"], ["Secret"])


async def test_mention_has_entity_in_text_and_in_card(bot, server):
    messages = await bot()
    for buttons in [], ["OK"]:
        await messages.send(TO, f"Hi {mention(ADA, 'Ada')}", buttons=buttons)
    text, question = server.messages.values()
    card = question["attachments"][0]["content"]
    entities = [{"type": "mention", "text": "<at>Ada</at>", "mentioned": {"id": ADA, "name": "Ada"}}]
    assert (text["text"], text["entities"]) == ("Hi <at>Ada</at>", entities)
    assert (card["body"][0]["text"], card["msteams"]["entities"]) == ("<at>Ada</at>", entities)


async def test_literal_tag_and_channel_id_have_no_mention_entity(bot, server):
    messages, tag = await bot(), f'<at user="{ADA}">Ada</at>'
    for text in tag, escape(tag), f"`{tag}`", f"```\n{tag}\n```", mention("19:news@thread.tacv2", "News"):
        await messages.send(TO, text)
    assert [activity.get("entities") for activity in server.messages.values()] == [None] * 5


def list_contents(server):
    return [(activity.get("text"), activity.get("attachments")) for activity in server.messages.values()]


@pytest.mark.parametrize("old_native", [None, CARD])
async def test_edit_puts_card_in_separate_activity(bot, server, old_native):
    messages = await bot(rate_limit=False)
    sent = await messages.send(TO, "Old", native=old_native)
    for title in ("First", "Second"):
        attachments = [CARD["attachments"][0] | {"content": {"title": title}}]
        assert (await messages.edit(sent, title, native={"attachments": attachments})).status == "sent"
        assert list_contents(server) == [(title, None), (None, attachments)]
    await messages.delete(sent)
    assert not server.messages


@pytest.mark.parametrize(("old_text", "old_native"), [("Old", CARD), ("", CARD), ("Old", None)])
@pytest.mark.parametrize("has_card", [False, True])
async def test_edit_replaces_text_and_card(bot, server, old_text, old_native, has_card):
    messages = await bot(rate_limit=False)
    attachments = [CARD["attachments"][0] | {"content": {"title": "New"}}]
    sent = await messages.send(TO, old_text, native=old_native)
    result = await messages.edit(sent, "New", native={"attachments": attachments} if has_card else None)
    assert result.status == "sent"
    assert list_contents(server) == [("New", None)] + [(None, attachments)] * has_card
    await messages.edit(sent, "Last")
    assert list_contents(server) == [("Last", None)]


async def test_edit_removes_buttons_of_image(bot, server):
    messages = await bot(rate_limit=False)
    sent = await messages.send(TO, "Old", attachments=[File(PNG, "dot.png")], buttons=["Yes"])
    await messages.edit(sent, "New")
    [(text, _), (_, [image])] = list_contents(server)
    assert (text, image["name"]) == ("New", "dot.png")


@pytest.mark.parametrize("mode", ["partial", "native"])
async def test_live_final_puts_card_in_separate_activity(bot, server, mode):
    async with (await bot(rate_limit=False)).live(TO, mode=mode, native=CARD) as live:
        await live.append("One ")
        await wait_until(server.get_texts)
        await live.append("two")
    assert list_contents(server) == [("One two", None), (None, CARD["attachments"])]
    assert live.result.receipt.platform_ids == tuple(server.messages)
    assert not any("attachments" in request.fields for request in server.calls("put"))
