"""A dropped event is stored under its chat, so that `erase` finds it, or else without its payload."""

import pytest

from sendledger.adapters.discord import events as discord
from sendledger.adapters.discord.guilds import Guild
from sendledger.adapters.feishu import events as feishu
from sendledger.adapters.google_chat import events as google_chat
from sendledger.adapters.imessage import IMessage
from sendledger.adapters.irc import IRC
from sendledger.adapters.line import Line
from sendledger.adapters.mattermost import events as mattermost
from sendledger.adapters.nextcloud_talk import NextcloudTalk
from sendledger.adapters.qq import QQ
from sendledger.adapters.signal import Signal
from sendledger.adapters.slack import events as slack
from sendledger.adapters.telegram import Telegram
from sendledger.adapters.twitch import Twitch
from sendledger.domain.inbound.incoming import NO_TARGET

TEXT = "confidential"
TELEGRAM_MESSAGE = {"chat": {"id": -5, "type": "supergroup"}, "text": TEXT}
FEISHU_HEADER = {"event_id": "e", "event_type": "im.message.recalled_v1"}


def create_translator(adapter):
    return lambda raw: adapter.receiver.translate_or_reject(raw)[0]


TRANSLATORS = {
    "discord": lambda raw: discord.translate({"t": "MESSAGE_DELETE", "s": 1, "d": raw}, "1", Guild()),
    "feishu": lambda raw: feishu.translate_event({"header": FEISHU_HEADER, "event": raw}, "bot"),
    "google_chat": lambda raw: google_chat.translate({"type": "REMOVED_FROM_SPACE", **raw}, None),
    "imessage": create_translator(IMessage()),
    "irc": create_translator(IRC("example.org", "bot")),
    "line": lambda raw: create_translator(Line("token", channel_secret="secret"))(
        {"type": "unsend", "webhookEventId": "e", "timestamp": 1, **raw}
    ),
    "mattermost": lambda raw: mattermost.translate({"event": "posted", "data": raw}, None),
    "nextcloud_talk": create_translator(NextcloudTalk("https://example.org", bot_secret="s" * 40)),
    "qq": lambda raw: create_translator(QQ("1", "secret"))({"op": 0, "id": "e", "t": "GROUP_DEL_ROBOT", "d": raw}),
    "signal": create_translator(Signal("+15550000001")),
    "slack": lambda raw: slack.translate({"event_id": "e", "event": {"type": "message", **raw}}, None),
    "telegram": lambda raw: create_translator(Telegram("1:token"))({"update_id": 1, **raw}),
    "twitch": create_translator(Twitch("id", "secret", "refresh", channels=["5"])),
}


@pytest.mark.parametrize(
    ("platform", "raw", "chat_id", "thread"),
    [
        ("discord", {"channel_id": "5"}, "5", None),
        ("feishu", {"chat_id": "oc_5"}, "oc_5", None),
        ("google_chat", {"space": {"name": "spaces/A"}}, "spaces/A", None),
        ("imessage", {"chat_guid": "iMessage;-;+15550000002"}, "+15550000002", None),
        ("irc", {"id": "e", "nick": "bot", "line": f":ann!a@h NOTICE #room :{TEXT}"}, "#room", None),
        ("line", {"source": {"groupId": "C5"}}, "C5", None),
        ("mattermost", {"channel_id": "c5", "post": TEXT}, "c5", None),
        ("nextcloud_talk", {"type": "Like", "target": {"id": "n3xtc10ud"}}, "n3xtc10ud", None),
        ("nextcloud_talk", {"type": "Join", "object": {"id": "n3xtc10ud"}}, "n3xtc10ud", None),
        ("qq", {"group_openid": "G5"}, "G5", None),
        ("signal", {"envelope": {"sourceUuid": "u5", "dataMessage": TEXT}}, "u5", None),
        ("slack", {"subtype": "message_deleted", "channel": "C5", "ts": "2.0", "deleted_ts": "1.0"}, "C5", "1.0"),
        ("slack", {"subtype": "message_changed", "channel": "D5", "message": {"ts": "1.0"}}, "D5", None),
        ("slack", {"type": "pin_added", "item": {"channel": "C5"}}, "C5", None),
        ("telegram", {"business_message": TELEGRAM_MESSAGE}, "-5", None),
        ("telegram", {"message": TELEGRAM_MESSAGE | {"is_topic_message": True, "message_thread_id": 9}}, "-5", "9"),
        ("telegram", {"callback_query": {"message": TELEGRAM_MESSAGE}}, "-5", None),
        ("twitch", {"broadcaster_user_id": "5"}, "5", None),
    ],
)
def test_unsupported_or_malformed_event_has_its_chat(platform, raw, chat_id, thread):
    incoming = TRANSLATORS[platform](raw)
    assert (incoming.kind, incoming.target.id, incoming.target.thread) == ("other", chat_id, thread)


@pytest.mark.parametrize("platform", TRANSLATORS)
def test_event_without_chat_stores_no_payload(platform):
    incoming = TRANSLATORS[platform]({"unknown": {"text": TEXT}})
    assert (incoming.target, incoming.raw) == (NO_TARGET, None)
    assert TEXT not in repr(incoming)
