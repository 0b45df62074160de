"""QQ's inbound content, mentions and error codes."""

import json
from base64 import b64encode

import pytest

from sendledger import escape, mention
from tests.adapters.qq.fake_server import ADA, ROOM
from tests.support.listeners import wait_for_first_failure
from tests.support.wait import wait_until

ADDRESS = f"bot:group/{ROOM}"
FACE = f'<faceType=1,faceId="14",ext="{b64encode(b'{"text": "smile"}').decode()}">'
MENTIONS = [{"id": "BOT0", "is_you": True}, {"id": "BOB0", "username": "Bob"}]
VOICE = {"url": "//files.invalid/1", "content_type": "voice", "asr_refer_text": "hello"}
ELEMENTS = [{"author": {"username": "Bob"}, "content": "Ship it"}]


@pytest.mark.parametrize(
    ("text", "fields", "expected_text"),
    [
        (f"<@BOT0> ask <@BOB0> {FACE}", {"mentions": MENTIONS}, "ask @Bob [Sticker: smile]"),
        ('<faceType=6,faceId="0",ext="">', {}, "[Sticker]"),
        ("", {"attachments": [VOICE]}, "hello"),
        ("", {"ark_data": {"ark_type": "map", "fields": {"address": "1 Main St"}}}, "[Location: 1 Main St]"),
        ("", {"ark_data": {"ark_type": "contact_card", "fields": {"nickname": "Bob"}}}, "[Contact: Bob]"),
        ("", {"ark_data": {"fields": {"title": "A", "jump_url": "https://a.invalid"}}}, "[Card: A, https://a.invalid]"),
        ("", {"message_type": 102, "msg_elements": ELEMENTS}, "[Forwarded: Bob]\nShip it"),
        (" ", {"message_type": 103, "msg_elements": ELEMENTS}, "[Forwarded: Bob]\nShip it"),
        ("yes", {"message_type": 103, "msg_elements": ELEMENTS}, "yes"),
    ],
)
async def test_message_content_is_decoded(server, text, fields, expected_text):
    [event] = server.adapter().receiver.translate(json.loads(server.build_message_request(text, **fields).body))
    assert event.body.text == expected_text


async def test_menu_click_is_action_and_is_acknowledged(server, bot):
    request = server.build_message_request(
        "", kind="INTERACTION_CREATE", id="click1", user_openid=ADA, data={"resolved": {"feature_id": "help"}}
    )
    event = (await (await bot()).push_and_receive(request)).event
    assert (event.kind, event.value, event.sender.id) == ("action", "help", ADA)
    [call] = await wait_until(lambda: [call for call in server.calls("acknowledge") if call.status == 200])
    assert call.path == "/interactions/click1"


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (40054006, "transient"),
        (40054002, "permission"),
        (40054003, "permission"),
        (40034006, "invalid_payload"),
    ],
)
@pytest.mark.parametrize("status", [400, 500])
async def test_error_code_overrides_http_status(server, bot, code, kind, status):
    server.fail(status, {"code": code})
    failure = await wait_for_first_failure(await bot(), ADDRESS)
    assert (failure.kind, failure.not_posted) == (kind, True)


@pytest.mark.parametrize("code", [50055001, 50055002, 50055006])
@pytest.mark.parametrize("status", [400, 500])
async def test_server_error_is_no_proof_that_nothing_was_posted(server, bot, code, status):
    server.fail(status, {"code": code})
    failure = await wait_for_first_failure(await bot(), ADDRESS)
    assert (failure.kind, failure.not_posted) == ("transient", False)


async def test_markdown_mentions_one_user_without_allowing_mass_mentions(server, bot):
    tag, messages = f'<qqbot-at-user id="{ADA}" />', await bot(markdown=True)
    for text in mention(ADA, "Ada"), tag, escape(tag), "<qqbot-at-everyone />":
        await messages.send(ADDRESS, text)
    assert [text if "<qqbot-" in text else None for text in server.get_contents()] == [tag, tag, None, None]
