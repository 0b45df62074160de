import json
from hashlib import sha256

import pytest

from sendledger import File, InvalidConfig, mention
from sendledger.adapters.nextcloud_talk import NextcloudTalk
from tests.adapters.nextcloud_talk.fake_server import OCS_ERROR, ROOM, SECRET, USER, TalkServer
from tests.support.listeners import wait_for_first_failure
from tests.support.wait import wait_until

ADDRESS = f"bot:{ROOM}"


@pytest.mark.parametrize(("account", "status"), [({}, "unknown"), (USER, "sent")])
async def test_400_after_post_causes_no_duplicate(bot, server, account, status):
    server.fail(400, OCS_ERROR, posted=True)
    assert (await (await bot(**account)).send(ADDRESS, "Once")).status == status
    assert len(server.list_sent_messages()) == 1


async def test_federation_error_is_unknown_outcome(bot, server):
    messages = await bot(**USER)
    server.fail(422, OCS_ERROR, posted=True)
    failure = await wait_for_first_failure(messages, ADDRESS)
    assert (failure.kind, failure.not_posted) == ("transient", False)


async def test_reply_to_missing_message_omits_reply_to(bot, server):
    assert (await (await bot(**USER)).send(ADDRESS, "Once", reply_to="99")).status == "sent"
    assert [message.get("replyTo") for message in server.list_sent_messages()] == [None]


@pytest.mark.parametrize("scenario", ["long history", "copy from another actor", "cleared", "expired"])
@pytest.mark.usefixtures("idle_clock")
async def test_reconcile_paginates_and_proves_absence_only_in_complete_history(bot, server, scenario):
    messages = await bot(**USER, timeout=0.3, max_checks=1)
    server.fail(500, posted=scenario == "long history")
    id = (await messages.enqueue(ADDRESS, "Once")).id
    await wait_until(lambda: server.calls("post"))
    if scenario == "long history":
        await wait_until(server.list_sent_messages)
        for _ in range(450):
            server.add("chatter")
    elif scenario == "copy from another actor":
        server.add("Once", referenceId=sha256(f"{id}-0".encode()).hexdigest())
    elif scenario == "cleared":
        server.add("", systemMessage="history_cleared")
    else:
        server.expiration = 60
    await messages.until_idle()
    is_held = scenario in ("cleared", "expired")
    assert (await messages.state.get(id)).status == ("unknown_after_send" if is_held else "sent")
    assert len(server.list_sent_messages()) == (not is_held)


async def test_files_with_equal_names_do_not_collide(bot, server):
    result = await (await bot(**USER)).send(ADDRESS, attachments=[File(b"one", "a b.txt"), File(b"two", "a b.txt")])
    assert list(server.files.values()) == [b"one", b"two"]
    assert result.receipt.platform_ids == tuple(str(message["id"]) for message in server.list_sent_messages())


async def test_share_posted_with_403_is_sent(bot, server):
    server.fail(403, OCS_ERROR, on="share", posted=True)
    result = await (await bot(**USER)).send(ADDRESS, attachments=[File(b"one", "a.txt")])
    assert (result.status, len(server.list_sent_messages())) == ("sent", 1)


async def test_invalid_secret_pauses_channel_after_one_attempt(bot, server):
    messages = await bot(bot_secret="x" * 40)
    first = await messages.enqueue(ADDRESS, "a")

    async def get_failure():
        return (await messages.state.get(first.id)).failure

    assert (await wait_until(get_failure)).kind == "auth"
    assert [(await messages.send(ADDRESS, text, timeout=0.15)).status for text in "bc"] == ["queued", "queued"]
    assert len(server.calls("post")) == 1


async def test_mentions_are_expanded_and_command_is_parsed(bot, server):
    parameters = {"mention-user1": {"type": "user", "id": "robot", "name": "Robot"}}
    inbound = await (await bot(**USER)).push_and_receive(
        server.build_signed_request(server.add("{mention-user1} /run {x}"), parameters)
    )
    event = inbound.event
    assert (inbound.text, event.mentioned, event.value, event.arguments) == ("@Robot /run {x}", True, "run", "{x}")


@pytest.mark.parametrize("name", ["message", ""])
async def test_shared_file_is_message_and_system_message_is_not(bot, server, name):
    messages, file = await bot(), {"file": {"type": "file", "id": "7", "name": "plan.pdf"}}
    await messages.push(server.build_signed_request(server.add("{actor} joined"), type="Activity", name="user_added"))
    for text in "{file}", "What is this?":
        await messages.push(server.build_signed_request(server.add(text), file, "Activity", name))
    await messages.until_idle()
    await wait_until(lambda: len(messages.received) >= 2)
    assert [inbound.text for inbound in messages.received] == ["[File: plan.pdf]", "What is this?\n[File: plan.pdf]"]


async def test_reply_ignores_unsigned_backend_header(bot, server):
    async with TalkServer() as other_server:
        request = server.build_signed_request(server.add("ping"))
        request.headers["x-nextcloud-talk-backend"] = other_server.url
        await (await bot()).push_and_receive(request)
        assert ([message["message"] for message in server.list_sent_messages()], other_server.requests) == (
            ["pong"],
            [],
        )


@pytest.mark.parametrize("settings", [{}, {"bot_secret": "short"}, {"bot_secret": SECRET, "user": "robot"}])
def test_incomplete_credentials_are_rejected(settings):
    with pytest.raises(InvalidConfig, match=r"bot_secret|app_password"):
        NextcloudTalk("https://cloud.invalid", **settings)


@pytest.mark.parametrize("text", ["@allô", "@all请看"])
async def test_all_mention_before_non_ascii_letter_is_neutralized(bot, server, text):
    await (await bot()).send(ADDRESS, f"{text} @allan")
    assert server.list_sent_messages()[0]["message"] == f"@\u200b{text[1:]} @allan"


async def test_thread_has_own_session_and_bot_posts_to_its_address(bot, server):
    messages, root_id = await bot(), server.add("A thread")["id"]
    for fields in {}, {"threadId": root_id}:
        await messages.push_and_receive(server.build_signed_request(server.add("hello", **fields)))
    assert [inbound.session for inbound in messages.received] == [ADDRESS, f"{ADDRESS}/{root_id}"]
    await messages.send(f"{ADDRESS}/{root_id}", "Inside")
    assert [message["threadId"] for message in server.list_sent_messages()] == [root_id]


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"type": "geo-location", "latitude": "1.5", "longitude": "2.5"}, "[Location: Lunch, 1.5, 2.5]"),
        ({"type": "talk-poll"}, "[Poll: Lunch]"),
        ({"type": "deck-card", "link": "https://cloud.invalid/7"}, "[Card: Lunch, https://cloud.invalid/7]"),
    ],
)
async def test_shared_object_is_text(server, fields, expected_text):
    parameters = {"object": {"id": 7, "name": "Lunch"} | fields}
    request = server.build_signed_request(server.add("{object}"), parameters, "Activity", "object_shared")
    [event] = server.adapter().receiver.translate(json.loads(request.body))
    assert (event.kind, event.body.text) == ("message", expected_text)


async def test_added_and_removed_reactions_are_events(server):
    like = json.loads(server.build_signed_request(server.add("hello"), type="Like").body) | {"content": "👍"}
    undo = {"type": "Undo", "actor": like["actor"], "object": like, "target": like["target"]}
    events = [event for raw in (like, undo) for event in server.adapter().receiver.translate(raw)]
    assert [(event.kind, event.platform_id, event.value) for event in events] == [
        ("reaction", "1", "👍"),
        ("reaction", "1", None),
    ]


@pytest.mark.parametrize(("user_id", "expected_text"), [("users/a b", '( @"a b")'), ("guests/0f", '( @"guest/0f")')])
async def test_mention_is_quoted_and_follows_space(bot, server, user_id, expected_text):
    await (await bot()).send(ADDRESS, f"({mention(user_id, 'Ada')})")
    assert server.list_sent_messages()[0]["message"] == expected_text


async def test_repeated_reaction_is_a_new_event_and_its_replay_is_not(server):
    receiver, record = server.adapter().receiver, server.add("hello")
    first, second = (server.build_signed_request(record, type="Like") for _ in range(2))
    signature = first.headers["x-nextcloud-talk-signature"]
    replay = first._replace(headers=first.headers | {"x-nextcloud-talk-signature": signature.upper()})
    assert first.body == second.body
    first_id, second_id, replay_id = [(await receiver.parse(each))[0].event_id for each in (first, second, replay)]
    assert first_id == replay_id != second_id
