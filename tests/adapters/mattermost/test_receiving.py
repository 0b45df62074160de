"""Receiving from Mattermost: resume, backfill, slash commands and button clicks."""

import json

import msgspec
import pytest

from sendledger.adapters import gateway_failure
from sendledger.adapters.mattermost import receiver
from sendledger.adapters.mattermost.events import translate
from sendledger.adapters.mattermost.payloads import User
from sendledger.adapters.mattermost.reactions import decode_emoji
from sendledger.adapters.support import backfill
from tests.adapters.mattermost.fake_server import (
    BOT,
    CALLBACKS,
    CHANNEL_ID,
    COMMAND_TOKEN,
    DIRECT,
    USER_ID,
    list_buttons,
)
from tests.support.wait import wait_until
from tests.support.webhook_client import push


def record_events(messages, received):
    async def record_event(inbound):
        received.append(inbound.event)

    for kind in "message", "command", "action", "edit", "reaction":
        getattr(messages, f"on_{kind}")(record_event)
    return messages


async def push_request(messages, request):
    status, _ = await push(messages, request, "mm")
    return status


async def receive_post(server, received):
    await wait_until(lambda: server.sockets)
    post = await server.say(DIRECT, "live")
    await wait_until(lambda: received)
    return post


def translate_post(**fields):
    post = {"id": "p1", "channel_id": CHANNEL_ID, "user_id": USER_ID, **fields}
    return translate(
        {"event": "posted", "data": {"post": json.dumps(post), "sender_name": "@ada"}}, User(BOT, "ledger")
    )


async def test_resume_replays_edits_and_reactions(create_engine, server):
    received = []
    async with record_events(create_engine(), received):
        post = await receive_post(server, received)
        async with server.down():
            await server.emit("typing", DIRECT)
            await server.emit("post_edited", DIRECT, post=json.dumps(post | {"message": "new", "edit_at": 5}))
            reaction = {"user_id": USER_ID, "post_id": post["id"], "emoji_name": "tada"}
            await server.emit("reaction_added", DIRECT, reaction=json.dumps(reaction))
        await wait_until(lambda: len(received) == 3)
    assert [(event.kind, event.body.text or event.value) for event in received[1:]] == [
        ("edit", "new"),
        ("reaction", "🎉"),
    ]
    assert ({event.target.kind for event in received}, len(server.connections)) == ({"direct"}, 1)


@pytest.mark.parametrize("gap", ["a restart", "a disconnection too long to resume"])
async def test_backfill_delivers_missed_posts_once_in_order(create_engine, server, gap):
    received, missed = [], [f"missed {number}" for number in range(5)]
    await server.say(DIRECT, "before the first start", create_at=1000)

    async def post_missed_messages():
        for text in missed:
            await server.say(DIRECT, text)
        for _ in range(130):
            await server.emit("typing", DIRECT)

    async with record_events(create_engine(), received) as messages:
        await receive_post(server, received)
        if gap != "a restart":
            async with server.down():
                await post_missed_messages()
            await wait_until(lambda: len(received) > 5)
        await messages.until_idle()
    if gap == "a restart":
        await post_missed_messages()
        async with record_events(create_engine(), received):
            await wait_until(lambda: len(received) > 5)
    assert [event.body.text for event in received] == ["live", *missed]


async def test_failed_backfill_is_retried(create_engine, server):
    received = []
    async with record_events(create_engine(), received) as messages:
        await receive_post(server, received)
        await messages.until_idle()
    await server.say(DIRECT, "missed")
    server.fail(on="list_posts")
    async with record_events(create_engine(), received):
        await wait_until(lambda: received[-1].body.text == "missed")


async def test_idle_connection_is_pinged_and_pong_reports_liveness(create_engine, server, monkeypatch):
    monkeypatch.setattr(receiver, "PING_SECONDS", 0.01)
    delivered = []

    class Inbox:
        def cursor(self):
            return None

        def report_problem(self, source, problem):
            assert problem is None

        async def deliver(self, events, cursor=None):
            delivered.append(events)
            if len(delivered) == 4:
                raise StopAsyncIteration

    adapter = create_engine().channels["mm"]
    await adapter.receiver.account()
    with pytest.raises(StopAsyncIteration):
        await adapter.receiver.listen(Inbox())
    await adapter.close()
    assert delivered == [[]] * 4


async def test_only_authentic_callbacks_are_recorded_without_credentials(create_engine, server):
    received = []
    async with record_events(create_engine(**CALLBACKS), received) as messages:
        sent = await messages.send(f"mm:{CHANNEL_ID}", "Sure?", buttons=["No"])
        click = server.build_click_request(sent.receipt.primary_id, "No")
        altered = [
            click._replace(body=click.body.replace(*substitution))
            for substitution in [(b"No", b"Yes"), (CHANNEL_ID.encode(), DIRECT.encode())]
        ]
        for forged in *altered, server.build_command_request(CHANNEL_ID, "/deploy", "", token="guess"):
            assert await push_request(messages, forged) == 401
        for authentic in click, click, server.build_command_request(CHANNEL_ID, "/Deploy", "now"):
            assert await push_request(messages, authentic) == 200
        await messages.until_idle()
    assert [(event.kind, event.value, event.arguments) for event in received] == [
        ("action", "No", ""),
        ("command", "deploy", "now"),
    ]
    assert not any(secret in repr(received) for secret in (COMMAND_TOKEN, "signature", "response_url"))


async def test_button_click_resolves_question_in_thread(create_engine, server):
    messages = create_engine(**CALLBACKS)

    @messages.on_message
    async def confirm(inbound):
        await inbound.typing()
        content = await inbound.attachments[0].read()
        await inbound.reply(f"{content.decode()} {await inbound.ask('Sure?')}")

    async with messages:
        await wait_until(lambda: server.sockets)
        server.files["f1"] = {"content": b"plan"}
        root = (await server.say(CHANNEL_ID, "deploy", file_ids=["f1"]))["id"]
        (question,) = await wait_until(lambda: server.shown(CHANNEL_ID))
        await push_request(messages, server.build_click_request(question["id"], list_buttons(question)[0]["name"]))
        await wait_until(lambda: server.shown(CHANNEL_ID)[-1]["message"] == "plan True")
    assert {post["root_id"] for post in server.shown(CHANNEL_ID)} == {root}
    assert server.calls("typing")[0].fields == {"channel_id": CHANNEL_ID, "parent_id": root}


async def test_typing_with_revoked_token_pauses_channel(create_engine, server):
    server.fail_with_id(401, "api.context.session_expired.app_error", on="typing")
    messages = create_engine()

    @messages.on_message
    async def work(inbound):
        await inbound.typing()

    async def get_pause():
        return (await messages.state.channel("mm")).pause

    async with messages:
        await wait_until(lambda: server.sockets)
        # A successful probe would end the pause.
        server.fail_with_id(401, "api.context.session_expired.app_error", on="get_me", times=100)
        await server.say(DIRECT, "hi")
        await wait_until(get_pause)


def test_origin_tag_requires_bot_sender():
    props = {"sendledger": {"origin": msgspec.json.encode(gateway_failure()).decode()}}
    assert translate_post(props=props).origin is None
    assert translate_post(props=props | {"from_bot": "true"}).origin == gateway_failure()


def test_mentions_commands_and_system_posts_are_translated():
    texts = ["hi @Ledger.", "@ledger.two", "me@ledger", "@ledgers"]
    assert [translate_post(message=text).mentioned for text in texts] == [True, False, False, False]
    assert translate_post(type="system_join_channel", message="ada joined").kind == "other"
    command = translate_post(message="@ledger !status now")
    assert (command.kind, command.value, command.arguments) == ("command", "status", "now")


def test_repeated_reaction_removal_has_new_event_id():
    def translate_removal(update_at):
        reaction = {"user_id": USER_ID, "post_id": "p1", "emoji_name": "tada", "create_at": 0, "update_at": update_at}
        return translate({"event": "reaction_removed", "data": {"reaction": json.dumps(reaction)}}, User(BOT))

    assert translate_removal(1).event_id == translate_removal(1).event_id != translate_removal(2).event_id


def test_override_username_is_not_trusted():
    assert translate_post().sender.username == "ada"
    assert translate_post(props={"from_webhook": "true", "override_username": "@ada"}).sender.username is None


async def test_rate_limited_backfill_does_not_block_live_posts(create_engine, server, monkeypatch):
    monkeypatch.setattr(backfill, "ORDERING_TIMEOUT_SECONDS", 0)
    received = []
    async with record_events(create_engine(), received) as messages:
        await receive_post(server, received)
        await messages.until_idle()
    await server.say(CHANNEL_ID, "missed")
    server.fail(429, "limit exceeded", headers={"Retry-After": "3600"}, on="list_posts")
    async with record_events(create_engine(), received) as messages:
        await wait_until(lambda: not server.faults)
        await server.say(DIRECT, "during")
        await wait_until(lambda: len(received) == 2)
        await messages.until_idle()
    async with record_events(create_engine(), received):
        await wait_until(lambda: len(received) == 3)
    assert [event.body.text for event in received] == ["live", "during", "missed"]


async def test_select_menu_delivers_only_an_offered_option(create_engine, server):
    actions = [
        {"type": "select", "name": "Size", "options": [{"text": "Small", "value": "s"}]},
        {"type": "select", "name": "Owner", "data_source": "users"},
        {"name": "Stop"},
    ]
    clicks = [("Size", "s"), ("Size", "xl"), ("Owner", USER_ID), ("Owner", "xl"), ("Stop", "xl")]
    received = []
    async with record_events(create_engine(**CALLBACKS), received) as messages:
        sent = await messages.send(
            f"mm:{CHANNEL_ID}", "Pick", native={"props": {"attachments": [{"actions": actions}]}}
        )
        statuses = [
            await push_request(
                messages, server.build_click_request(sent.receipt.primary_id, label, selected_option=value)
            )
            for label, value in clicks
        ]
        await messages.until_idle()
    assert (statuses, [event.value for event in received]) == ([200, 401, 200, 401, 200], ["s", USER_ID, "Stop"])


@pytest.mark.parametrize(
    ("props", "expected"),
    [
        (
            {
                "attachments": [
                    {"fallback": "x", "title": "Down", "text": "db1", "fields": [{"title": "Code", "value": 5}]}
                ]
            },
            "Down\ndb1\nCode: 5",
        ),
        ({"attachments": [None, 5, {"fallback": "Only this"}]}, "Only this"),
        ({"mm_blocks": [{"type": "container", "content": [{"type": "text", "text": "Block"}]}]}, "Block"),
        ({"blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": "Section"}}]}, "Section"),
        ({"cards": [{"body": [{"type": "TextBlock", "text": "!status"}]}]}, "!status"),
    ],
)
def test_text_in_props_is_received(props, expected):
    event = translate_post(props=props)
    assert (event.kind, event.body.text) == ("message", expected)


def test_forwarded_post_is_not_a_mention():
    embed = {"type": "permalink", "data": {"post": {"id": "p0", "message": "hi @ledger"}}}
    event = translate_post(message="see this", metadata={"embeds": [embed]})
    assert (event.body.text, event.mentioned) == ("see this\n[Forwarded]\nhi @ledger", False)


def test_post_without_readable_content_is_ignored():
    assert [translate_post(**fields).kind for fields in ({}, {"type": "burn_on_read", "file_ids": ["f"]})] == [
        "other"
    ] * 2


def test_reaction_names_are_decoded():
    assert list(map(decode_emoji, ["+1", "+1_medium_light_skin_tone", "party_parrot"])) == [
        "👍",
        "👍🏼",
        "party_parrot",
    ]
