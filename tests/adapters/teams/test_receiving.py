import json
import time

import jwt
import pytest

from tests.adapters.teams.fake_server import ADA, APP, BOT, CHANNEL, GROUP, PERSONAL, FakeTeams
from tests.support.issuer import Issuer
from tests.support.wait import wait_until
from tests.support.webhook_client import push


async def test_invalid_token_records_nothing(bot, server):
    messages, activity = await bot(), server.build_activity("hello")
    unsigned = jwt.encode({"aud": APP}, None, "none", {"kid": "platform"})
    for request in [
        server.sign_request(activity, aud="another-app"),
        server.sign_request(activity, iss="https://issuer.invalid"),
        server.sign_request(activity, exp=time.time() - 400),
        server.sign_request(activity, exp=None),
        server.sign_request(activity, serviceurl=None),
        server.sign_request(activity, serviceurl=f"{server.url}/amer/"),
        server.sign_request(activity, Issuer("other"), kid="platform"),
        server.sign_request(activity, Issuer("other")),
        server.sign_request(activity | {"channelId": "webchat"}),
        server.sign_request(activity)._replace(headers={"authorization": f"Bearer {unsigned}"}),
    ]:
        assert await messages.push(request) in (401, 403)
    assert not await messages.state.list()
    assert len(server.calls("keys")) == 1


async def test_key_must_be_endorsed_for_teams(bot, server):
    server.endorsements = ["webchat"]
    assert await (await bot()).push(server.sign_request(server.build_activity("hello"))) in (401, 403)


async def test_keys_are_refetched_after_failure_and_rotation(bot, server, monkeypatch):
    messages = await bot()
    server.fail(503, on="keys")
    request = server.sign_request(server.build_activity("one"))
    assert await messages.push(request) == 503
    await messages.push_and_receive(request)
    monkeypatch.setattr("sendledger.adapters.transport.jwt.REFETCH_SECONDS", 0)
    server.issuer = Issuer("other")
    await messages.push_and_receive(server.sign_request(server.build_activity("two")))
    assert await messages.push(request) in (401, 403)


async def test_service_url_requires_verified_activity(bot, server):
    messages = await bot(typing=True)
    async with FakeTeams() as other_server:
        unverified = server.build_activity("ping", serviceUrl=f"{other_server.url}/emea/")
        assert await messages.push(server.sign_request(unverified, serviceurl=f"{server.url}/emea/")) in (401, 403)
        await messages.receive("bot", unverified)
        await wait_until(lambda: messages.received)
        await messages.push_and_receive(server.sign_request(server.build_activity("ping")))
        assert not other_server.requests
    replies = [
        request.path for request in server.calls("post") if request.fields and request.fields["type"] == "message"
    ]
    assert replies == [f"/{region}/v3/conversations/{PERSONAL}/activities" for region in ("teams", "emea")]


async def test_channel_mention_is_replied_to_in_thread(bot, server):
    mention = {"type": "mention", "text": "<at>Bot</at>", "mentioned": {"id": BOT}}
    activity = server.build_activity("<at>Bot</at> ping", thread := f"{CHANNEL};messageid=5", entities=[mention])
    await (await bot(require_mention=True)).push_and_receive(server.sign_request(activity))
    assert [(activity["text"], activity["conversation"]["id"]) for activity in server.messages.values()] == [
        ("pong", thread)
    ]


async def test_each_edit_and_reaction_is_an_event(bot, server):
    messages = await bot()
    for second in "12":
        edit = server.build_activity(second, type="messageUpdate", id="5", timestamp=f"2026-03-01T10:00:0{second}Z")
        assert (await messages.push_and_receive(server.sign_request(edit))).text == second
    like = server.build_activity(None, type="messageReaction", replyToId="5", reactionsAdded=[{"type": "like"}])
    event = (await messages.push_and_receive(server.sign_request(like))).event
    assert (event.kind, event.value, event.platform_id) == ("reaction", "👍", "5")


async def test_download_from_other_host_omits_token(bot, server):
    async with FakeTeams() as drive:
        image = {"contentType": "image/*", "contentUrl": f"{server.url}/emea/v3/attachments/1"}
        file = {
            "contentType": "application/vnd.microsoft.teams.file.download.info",
            "content": {"downloadUrl": f"{drive.url}/shared"},
        }
        inbound = await (await bot()).push_and_receive(
            server.sign_request(server.build_activity("", attachments=[image, file]))
        )
        assert [await attachment.read() for attachment in inbound.attachments] == [b"picture", b"document"]
        assert "Authorization" not in drive.calls("download_file")[0].headers


async def test_targeted_group_message_is_dropped(bot, server):
    messages = await bot()
    private = server.build_activity("ping", GROUP, recipient={"id": BOT, "isTargeted": True})
    assert await messages.push(server.sign_request(private)) == 200
    await messages.push_and_receive(server.sign_request(server.build_activity("hello", GROUP)))
    assert ([inbound.text for inbound in messages.received], server.get_texts()) == (["hello"], [])


@pytest.mark.parametrize("author", [BOT, ADA])
async def test_quoting_bot_counts_as_mention(server, author):
    quote = {"type": "quotedReply", "quotedReply": {"messageId": "5", "senderId": author}}
    [event] = server.adapter().receiver.translate(
        server.build_activity('<quoted messageId="5"/>yes', GROUP, entities=[quote])
    )
    assert (event.body.text, event.reply_to, event.mentioned) == ("yes", "5", author == BOT)


def build_execute_value(trigger="manual", **action):
    return {"action": {"type": "Action.Execute", **action}, "trigger": trigger}


@pytest.mark.parametrize(
    ("name", "value", "expected_value"),
    [
        ("adaptiveCard/action", build_execute_value(verb="approve"), "approve"),
        ("adaptiveCard/action", build_execute_value(verb="go", data={"sendledger": "yes"}), "yes"),
        ("adaptiveCard/action", build_execute_value(verb="go", data={"note": "hi"}), '{"verb":"go","note":"hi"}'),
        ("adaptiveCard/action", build_execute_value("automatic", verb="refresh"), None),
        ("task/submit", {"data": {"note": "hi"}}, '{"note":"hi"}'),
        ("suggestedActions/submit", "yes", "yes"),
        ("message/submitAction", {"actionValue": {"reaction": "like"}}, '{"reaction":"like"}'),
        ("application/search", {"queryText": "a"}, None),
    ],
)
async def test_invoke_with_submitted_data_is_action(server, name, value, expected_value):
    recipient = {"id": BOT, "isTargeted": True} if expected_value else {"id": BOT}
    activity = server.build_activity(None, type="invoke", name=name, value=value, replyToId="5", recipient=recipient)
    [event] = server.adapter().receiver.translate(activity)
    expected = ("action", expected_value, "5") if expected_value else ("other", None, None)
    assert (event.kind, event.value, event.platform_id, event.rejection_reason) == (*expected, None)


@pytest.mark.parametrize("ack", ["immediate", "after_record"])
async def test_execute_action_reaches_handler_and_gets_invoke_response(bot, server, ack):
    messages, value = await bot(ack=ack), build_execute_value(verb="approve")
    activity = server.build_activity(None, type="invoke", name="adaptiveCard/action", value=value)
    status, body = await push(messages, server.sign_request(activity))
    expected_result = {"statusCode": 200, "type": "application/vnd.microsoft.activity.message", "value": "OK"}
    assert (status, json.loads(body)) == (200, expected_result)
    assert [inbound.event.value for inbound in await wait_until(lambda: messages.received)] == ["approve"]
    assert not (await push(messages, server.sign_request(server.build_activity("hello"))))[1]


def build_html(content):
    return {"contentType": "text/html", "content": content}


FORWARD = '<blockquote itemtype="http://schema.skype.com/Forward"><p>Ship it</p></blockquote>'
REPLY = '<blockquote itemtype="http://schema.skype.com/Reply"><a href="https://old.invalid">Old</a></blockquote>'
CARD = {"body": [{"type": "TextBlock", "text": "Build 7"}, {"facts": [{"title": "State", "value": "green"}]}]}


@pytest.mark.parametrize(
    ("text", "attachment", "expected_text"),
    [
        ("<at>Bot</at>&nbsp;a &lt; b, <at>Bob</at>?x&copy=1", build_html("<p>copy</p>"), "a < b, @Bob?x&copy=1"),
        ("the doc", build_html('<a href="https://a.invalid/d">the doc</a>'), "the doc\nhttps://a.invalid/d"),
        ("https://a.invalid", build_html('<a href="https://a.invalid/">https://a.invalid</a>'), "https://a.invalid"),
        ("FYI", build_html(f"<p>FYI</p>{FORWARD}"), "FYI\n[Forwarded]\nShip it"),
        ("", build_html(f'{REPLY}<p><emoji alt="🙂"></emoji></p>'), "🙂"),
        (
            None,
            {"contentType": "application/vnd.microsoft.card.adaptive", "content": CARD},
            "[Card: Build 7, State, green]",
        ),
    ],
)
async def test_message_content_is_decoded(server, text, attachment, expected_text):
    mention = {"type": "mention", "mentioned": {"id": BOT, "name": "Bot"}}
    activity = server.build_activity(text, attachments=[attachment], entities=[mention])
    [event] = server.adapter().receiver.translate(activity)
    assert (event.kind, event.body.text, event.body.attachments) == ("message", expected_text, ())
