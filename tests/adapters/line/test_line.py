import pytest
from aiohttp import web

from sendledger import Button, File, InvalidConfig, InvalidMessage, mention
from sendledger.adapters import PlatformError, Target
from sendledger.adapters.line import Line
from sendledger.testkit.contract import AdapterContract
from tests.adapters.line.fake_server import GROUP, TOKEN, USER, LineHarness, build_signed_request, list_actions
from tests.support.engines import get_event_types
from tests.support.file_host import serve_public_files
from tests.support.wait import wait_until
from tests.support.webhook_client import ignore


class TestContract(LineHarness, AdapterContract):
    pass


@pytest.fixture
async def harness():
    async with (harness := LineHarness()).platform():
        yield harness


async def run_reply_handler(harness, database_url, event, text="answer", **settings):
    """Return the result of a handler's reply, and its event types."""
    results = []

    async def handle_message(inbound):
        results.append(await inbound.reply(text))

    async with harness.engine(database_url, handle_message, **settings) as messages:
        await harness.push(build_signed_request(event))
        [result] = await wait_until(lambda: results)
        return result, await get_event_types(messages, result.id)


def list_routes(harness):
    return [(call.operation, call.status) for call in harness.server.requests if call.operation in ("reply", "push")]


async def test_first_part_uses_reply_token_and_rest_use_push(harness, sqlite_url):
    result, _ = await run_reply_handler(harness, sqlite_url, harness.server.build_event("hi"), "a" * 5001)
    assert list_routes(harness) == [("reply", 200), ("push", 200)]
    assert [part.raw["route"] for part in result.receipt.parts] == ["reply", "push"]


@pytest.mark.parametrize(("age", "reply_calls"), [(120, []), (0, [("reply", 400)])])
async def test_expired_or_rejected_reply_token_reroutes_to_push(harness, sqlite_url, age, reply_calls):
    event = harness.server.build_event("hi", age=age)
    harness.server.reply_tokens.clear()
    result, history = await run_reply_handler(harness, sqlite_url, event)
    assert (result.status, list_routes(harness)) == ("sent", [*reply_calls, ("push", 200)])
    assert "rerouted" in history


@pytest.mark.parametrize(("posted", "status", "retry_status"), [(True, "unknown", 400), (False, "sent", 200)])
async def test_possibly_sent_reply_is_retried_and_never_pushed(harness, sqlite_url, posted, status, retry_status):
    harness.server.fail(on="reply", drop=True, posted=posted)
    result, _ = await run_reply_handler(harness, sqlite_url, harness.server.build_event("hi"))
    assert (result.status, list_routes(harness), len(harness.server.posted)) == (
        status,
        [("reply", 0), ("reply", retry_status)],
        1,
    )


async def test_push_with_lost_response_is_resolved_by_retry_key(harness, sqlite_url):
    await harness.lose_answer()
    result, _ = await run_reply_handler(harness, sqlite_url, harness.server.build_event("hi"), reply_tokens=False)
    assert list_routes(harness) == [("push", 0), ("push", 409)]
    assert result.receipt.platform_ids == tuple(message.id for message in harness.server.posted)


async def test_unsupported_file_is_sent_as_link(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        await messages.send(f"bot:{USER}", attachments=[File(b"%PDF", "bill.pdf")])
        assert await harness.fetch(harness.server.posted[0].text) == b"%PDF"


async def test_revoked_stateless_token_is_refreshed(harness, sqlite_url):
    async with harness.engine(sqlite_url, token=None, channel_id=7) as messages:
        for text in "one", "two":
            assert (await messages.send(f"bot:{USER}", text)).status == "sent"
            harness.server.tokens.clear()
    assert (len(harness.server.calls("issue")), len(harness.server.posted)) == (2, 2)


async def test_loading_animation_only_in_direct_chat(harness):
    adapter = harness.adapter()
    await adapter.receiver.typing(Target("group", GROUP))
    await adapter.receiver.typing(Target("direct", USER))
    await adapter.close()
    assert [(call.fields["chatId"], call.status) for call in harness.server.calls("loading")] == [(USER, 202)]


async def test_translates_mentions_commands_and_files(harness):
    adapter, mentions = harness.adapter(), {"mentionees": [{"index": 0, "length": 5, "type": "user", "isSelf": True}]}
    events = [
        harness.server.build_event("@Shop /help", group=True, mention=mentions),
        harness.server.build_event("", type="image"),
    ]
    command, image = adapter.receiver.translate({"events": events})
    assert (command.target.id, command.sender.id, command.mentioned, command.value) == (GROUP, USER, True, "help")
    assert await adapter.receiver.download(image.body.attachments[0]) == b"file 2"
    await adapter.close()


async def test_empty_webhook_is_accepted_and_missing_chat_fails(harness, sqlite_url):
    async with harness.engine(sqlite_url, ignore) as messages:
        await harness.push(build_signed_request())
        result = await messages.send("bot:U" + "f" * 32, "hello")
    assert (result.status, result.failure.kind, list_routes(harness)) == ("failed", "not_found", [("push", 400)])


def test_webhook_requires_channel_secret():
    assert Line(TOKEN).receiver is None
    with pytest.raises(InvalidConfig, match="channel_secret"):
        Line(TOKEN, channel_secret="")


async def test_download_during_transcoding_is_transient(harness):
    adapter = harness.adapter()
    [video] = adapter.receiver.translate(harness.server.build_event("", type="video"))
    harness.server.transcoding.add(video.platform_id)
    with pytest.raises(PlatformError, match="transient"):
        await adapter.receiver.download(video.body.attachments[0])
    await adapter.close()


async def test_mention_length_is_in_utf16_units(harness):
    mentions = {"mentionees": [{"index": 0, "length": 9, "type": "user", "isSelf": True}]}
    [command] = harness.sample.receiver.translate(
        harness.server.build_event("@Shop🍎🍎 /help", group=True, mention=mentions)
    )
    assert (command.kind, command.value) == ("command", "help")


async def test_redelivered_reply_token_is_used(harness, sqlite_url):
    event = harness.server.build_event("hi", age=300) | {"deliveryContext": {"isRedelivery": True}}
    await run_reply_handler(harness, sqlite_url, event)
    assert list_routes(harness) == [("reply", 200)]


@pytest.mark.parametrize(("usage", "status", "statuses"), [(199, "sent", [429, 200]), (200, "failed", [429])])
async def test_monthly_limit_is_retried_while_quota_remains(harness, sqlite_url, usage, status, statuses):
    await harness.refuse()
    harness.server.quota_usage = usage
    async with harness.engine(sqlite_url) as messages:
        assert (await messages.send(f"bot:{USER}", "hello")).status == status
    assert list_routes(harness) == [("push", http_status) for http_status in statuses]


async def test_translates_stickers_locations_postback_params_and_albums(harness):
    build_event, url = harness.server.build_event, "https://a.invalid/1.png"
    events = [
        build_event("Thanks", type="sticker", keywords=["bow", "smile"]),
        build_event("", type="location", title="Pier", latitude=1.5, longitude=2.5),
        harness.server.build_postback(data="book", params={"date": "2030-01-02"}),
        build_event("", type="image", imageSet={"id": "S1"}, contentProvider={"originalContentUrl": url}),
    ]
    *others, image = harness.sample.receiver.translate({"events": events})
    assert [(event.kind, event.value, event.body.text) for event in others] == [
        ("message", None, "[Sticker: bow, smile]\nThanks"),
        ("message", None, "[Location: Pier, 1.5, 2.5]"),
        ("action", "book", '{"date":"2030-01-02"}'),
    ]
    assert (image.album, image.body.attachments[0].url) == ("S1", url)


async def test_mention_notifies_only_in_group_and_never_from_plain_text(harness, sqlite_url):
    text = f"{mention(USER, 'Ada')} {{user0}}"
    async with harness.engine(sqlite_url) as messages:
        await messages.send(f"bot:{GROUP}", text)
        await messages.send(f"bot:{USER}", text)
        await messages.send(f"bot:{GROUP}", Line.dialect.mention_user("Ada", USER), plain=True)
        await messages.send(f"bot:{GROUP}", " ".join([mention(USER, "Ada")] * 21))
    assert [seen.text for seen in harness.server.posted[:2]] == [f"@{USER} {{user0}}", "@Ada {user0}"]
    assert [len(seen.mentioned_ids) for seen in harness.server.posted] == [1, 0, 0, 20]


async def test_many_long_buttons_are_sent_in_one_request(harness, sqlite_url):
    labels = [f"{number} {'長' * 50}" for number in range(99)]
    async with harness.engine(sqlite_url) as messages:
        await messages.send(f"bot:{USER}", "Pick", buttons=[*labels, Button("Docs", url="https://a.invalid/é")])
    text, *bubbles = harness.server.posted
    actions = [action for seen in bubbles for action in list_actions(seen.native)]
    assert (text.text, list_routes(harness)) == ("Pick", [("push", 200)])
    assert [action.get("displayText") or action["uri"] for action in actions] == [*labels, "https://a.invalid/%C3%A9"]


@pytest.mark.parametrize(
    ("buttons", "limit"), [([Button("Mail", url="mailto:a@a.invalid")], "https:"), (["長" * 1000] * 40, "30 KB")]
)
async def test_buttons_beyond_limit_are_rejected_at_once(harness, sqlite_url, buttons, limit):
    async with harness.engine(sqlite_url) as messages:
        with pytest.raises(InvalidMessage, match=limit):
            await messages.send(f"bot:{USER}", "Pick", buttons=buttons)


async def test_question_is_answered_by_postback(harness, sqlite_url):
    answers = []

    async def ask_size(inbound):
        answers.append(await inbound.ask_choice("Size?", ["Small", "Large"]))

    async with harness.engine(sqlite_url, ask_size):
        await harness.push(await harness.say("order"))
        [bubble] = await wait_until(lambda: harness.server.posted[1:])
        await harness.push(await harness.press(bubble, "Large"))
        assert await wait_until(lambda: answers) == ["Large"]


def test_malformed_event_does_not_reject_its_batch():
    valid = {"type": "message", "webhookEventId": "1", "timestamp": 1, "source": {"userId": USER}}
    valid["message"] = {"id": "1", "type": "text", "text": "hi"}
    events = LineHarness.sample.receiver.translate({"events": [valid | {"timestamp": None}, valid]})
    assert [(event.body.text, bool(event.rejection_reason)) for event in events] == [("", True), ("hi", False)]


async def test_external_content_is_downloaded_from_its_url(harness, monkeypatch):
    adapter = harness.adapter()
    async with serve_public_files(monkeypatch, {"a.png": web.Response(body=b"pixels")}) as url:
        event = harness.server.build_event("", type="image", contentProvider={"originalContentUrl": f"{url}/a.png"})
        [image] = adapter.receiver.translate(event)
        assert await adapter.receiver.download(image.body.attachments[0]) == b"pixels"
    await adapter.close()
