"""Telegram's capabilities, rate limits and content limits."""

import re

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body, ButtonRows, Poll
from ...domain.errors import InvalidMessage

CAPABILITIES = Capabilities(
    text_limit=4096,
    upload=True,
    remote_url=True,
    voice=True,
    caption_limit=1024,
    album_limit=10,
    reply=True,
    topic=True,
    native_quote=True,
    silent=True,
    buttons=True,
    polls=True,
    native_payloads=True,
    reactions=True,
    ephemeral=True,
    toasts=True,
    commands=True,
    edit=True,
    delete=True,
    native_stream=True,
    reconcile=True,
    probes_ids=True,
    retry_after=True,
)

# A window admits its count plus the burst: 30 per second for the bot, and 20 per minute for a group.
ACCOUNT_RATES = (Rate(27, 1, burst=3),)
GROUP_RATES = (Rate(17, 60, burst=3),)
PRIVATE_RATES = (Rate(1, 1, burst=3),)

QUOTE_LIMIT = 1024

ROUTING_FIELDS = frozenset(
    {
        "business_connection_id",
        "callback_query_id",
        "chat_id",
        "direct_messages_topic_id",
        "ephemeral_message_parameters",
        "inline_message_id",
        "message_id",
        "message_thread_id",
        "method",
        "receiver_user_id",
    }
)
"""Fields that select the recipient, or the message to change. Only the address may determine those."""

_BUTTON_URL = re.compile(r"(https?|tg)://\S+", re.IGNORECASE)


def validate(body: Body) -> None:
    _validate_buttons(body.buttons)
    if body.poll is not None:
        _validate_poll(body.poll)
    if not body.native:
        return
    if routing := sorted(ROUTING_FIELDS & body.native.keys()):
        raise InvalidMessage(f"a native payload cannot set {', '.join(routing)}: the address determines the recipient")
    if body.buttons and "reply_markup" in body.native:
        raise InvalidMessage("a Telegram message has one keyboard: set buttons or reply_markup, not both")
    if not (body.text.strip() or body.attachments or body.poll or body.native.get("text")):
        raise InvalidMessage("a native payload needs some text, an attachment or a poll")


def _validate_buttons(rows: ButtonRows) -> None:
    if (button_count := sum(map(len, rows))) > 100:
        raise InvalidMessage(f"Telegram takes at most 100 buttons, got {button_count}")
    for row in rows:
        if len(row) > 8:
            raise InvalidMessage(f"Telegram takes at most 8 buttons in a row, got {len(row)}")
        for button in row:
            if not button.label.strip():
                raise InvalidMessage("a button needs a label")
            if button.url and not _BUTTON_URL.fullmatch(button.url):
                raise InvalidMessage(f"the button {button.label!r} needs an https://, http:// or tg:// URL")


def _validate_poll(poll: Poll) -> None:
    length = len(poll.question) if poll.question.strip() else 0
    if not 1 <= length <= 300:
        raise InvalidMessage(f"a Telegram poll's question takes 1 to 300 characters, got {length}")
    if not 1 <= len(poll.options) <= 12:
        raise InvalidMessage(f"a Telegram poll takes 1 to 12 options, got {len(poll.options)}")
    for option in poll.options:
        if not option.strip() or len(option) > 100:
            raise InvalidMessage(f"a Telegram poll's option takes 1 to 100 characters, got {option!r:.120}")
