"""Decides which events reach a handler."""

from ..options import ChannelOptions
from ..origin import Origin, is_failure_echo
from ..value import Value
from .events import DropReason
from .incoming import Incoming


class EchoMatch(Value, frozen=True):
    """The result of looking up a platform message in the receipt index."""

    is_own: bool = False
    origin: Origin | None = None
    """Set if another channel of this ledger sent the message."""


NO_ECHO_MATCH = EchoMatch()


def get_echo_drop_reason(incoming: Incoming, echo_match: EchoMatch) -> DropReason | None:
    if incoming.own or echo_match.is_own:
        return "own_message"
    origin = echo_match.origin or incoming.origin
    from_bot = incoming.from_bot or echo_match.origin is not None
    return "failure_echo" if is_failure_echo(origin, from_bot=from_bot, is_group_chat=incoming.is_group_chat) else None


def get_drop_reason(incoming: Incoming, options: ChannelOptions, echo_match: EchoMatch) -> DropReason | None:
    if reason := get_echo_drop_reason(incoming, echo_match):
        return reason
    if incoming.rejection_reason is not None:
        return "preflight"
    if incoming.kind == "other":
        return "unsupported"
    if not _is_allowed(incoming, options):
        return "not_allowed"
    if incoming.from_bot and not (options.allow_bots is True or (options.allow_bots and is_addressed(incoming))):
        return "bot"
    return None


def is_addressed(incoming: Incoming) -> bool:
    return incoming.mentioned or not incoming.is_group_chat or incoming.kind in ("command", "action", "reaction")


def lacks_mention(incoming: Incoming, options: ChannelOptions) -> bool:
    return options.require_mention and not is_addressed(incoming)


def needs_parent_lookup(incoming: Incoming, options: ChannelOptions) -> bool:
    """Return whether the mention filter needs the author of the replied-to message, which many platforms omit."""
    needs_mention = options.require_mention or (incoming.from_bot and options.allow_bots == "mentions")
    return needs_mention and incoming.reply_to is not None and not is_addressed(incoming)


def get_session_key(channel: str, conversation: str, incoming: Incoming, options: ChannelOptions) -> str:
    if options.session_scope == "sender" and incoming.is_group_chat and incoming.sender is not None:
        return f"{channel}:{conversation}:{incoming.sender.id}"
    return f"{channel}:{conversation}"


def _is_allowed(incoming: Incoming, options: ChannelOptions) -> bool:
    """Match by id only, because a name can be changed or taken by another user."""
    allow_lists = ((options.allow_users, incoming.sender_ids), (options.allow_chats, incoming.chat_ids))
    return all(allowed_ids is None or any(str(id) in ids for id in allowed_ids) for allowed_ids, ids in allow_lists)
