"""Translates gateway dispatches into incoming events."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment, Body
from ...domain.inbound.incoming import NO_TARGET, Incoming
from ...domain.message import Sender
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import find_id
from ..support.inbound_events import create_remote_attachment, parse_command
from ..support.inbound_text import format_forwarded, join_lines
from .content import decode_tokens, format_message, iter_components, list_attachments
from .guilds import Guild
from .interactions import COMMAND, COMPONENT, MODAL_SUBMIT
from .payloads import EPHEMERAL, LOADING, Emoji, File, Message, MessageStub, Snowflake, User, get_snowflake_time

DISPATCH_TYPES = ("MESSAGE_CREATE", "MESSAGE_UPDATE", "MESSAGE_REACTION_ADD", "INTERACTION_CREATE")

_USER_MESSAGE_TYPES = (0, 19, 20, 23)
"""The other types are system messages, such as pins and joins."""
_IS_CROSSPOST = 1 << 1
_ATTACHMENT_OPTION = 11
_PRIVATE_CHANNEL = 2
"""The context of an interaction in a group DM, or in a DM between two other users."""


class _Dispatch(Struct):
    t: str
    d: object
    s: int | None = None


class _Member(Struct, frozen=True):
    user: User | None = None


class _Option(Struct):
    name: str
    type: int = 0
    value: str | int | float | bool | None = None
    options: tuple[_Option, ...] = ()


class _Resolved(Struct, frozen=True):
    users: dict[str, User] = {}
    messages: dict[str, Message] = {}
    attachments: dict[str, File] = {}


class _InteractionData(Struct, frozen=True):
    name: str = ""
    options: tuple[_Option, ...] = ()
    target_id: Snowflake | None = None
    """The user or message of a context menu command."""
    custom_id: str = ""
    values: tuple[str, ...] = ()
    components: tuple[Json, ...] = ()
    resolved: _Resolved = _Resolved()


class _Interaction(Struct):
    id: Snowflake
    type: int
    channel_id: Snowflake
    guild_id: Snowflake | None = None
    context: int | None = None
    member: _Member = _Member()
    user: User | None = None
    message: MessageStub | None = None
    data: _InteractionData = _InteractionData()


class _Reaction(Struct):
    user_id: Snowflake
    channel_id: Snowflake
    message_id: Snowflake
    emoji: Emoji
    guild_id: Snowflake | None = None
    member: _Member = _Member()


def translate(raw: Json, bot_id: str, guild: Guild) -> Incoming:
    """Raises `ValueError` if a dispatch of a supported type is malformed."""
    dispatch = msgspec.convert(raw, _Dispatch)
    match dispatch.t:
        case "MESSAGE_CREATE":
            incoming = _translate_create(msgspec.convert(dispatch.d, Message), bot_id, guild)
        case "MESSAGE_UPDATE":
            incoming = _translate_update(msgspec.convert(dispatch.d, Message), bot_id, guild)
        case "MESSAGE_REACTION_ADD":
            incoming = _translate_reaction(msgspec.convert(dispatch.d, _Reaction), dispatch.s, bot_id)
        case "INTERACTION_CREATE":
            incoming = _translate_interaction(msgspec.convert(dispatch.d, _Interaction), guild)
        case _:
            return Incoming(f"{dispatch.t}:{dispatch.s}", target=find_target(raw) or NO_TARGET)
    # An interaction's token is a credential.
    return replace(incoming, raw=raw | {"d": {name: value for name, value in raw["d"].items() if name != "token"}})


def find_target(raw: object) -> Target | None:
    """Return the channel of a dispatch, even if it is unsupported or malformed."""
    channel = find_id(raw, "d.channel_id")
    return _create_target(channel, find_id(raw, "d.guild_id")) if channel else None


def _translate_message(message: Message, bot_id: str, guild: Guild) -> Incoming:
    text, files = format_message(message, guild), list_attachments(message)
    is_crosspost = bool(message.flags & _IS_CROSSPOST)
    is_user_content = bool(text or files) and message.type in _USER_MESSAGE_TYPES
    return Incoming(
        message.id,
        "message" if is_user_content else "other",
        _create_target(message.channel_id, message.guild_id),
        _create_sender(replace(message.author, bot=True) if message.webhook_id else message.author),
        Body(format_forwarded(text, message.author.name) if is_crosspost else text, plain=True, attachments=files),
        platform_id=message.id,
        reply_to=None if is_crosspost else message.message_reference.reply_to,
        timestamp=message.created_at,
        mentioned=not is_crosspost and _is_bot_mentioned(message, bot_id, guild),
        own=message.author.id == bot_id,
    )


def _is_bot_mentioned(message: Message, bot_id: str, guild: Guild) -> bool:
    parent = message.referenced_message
    users = [*message.mentions, *([parent.author] if parent and parent.author else [])]
    # A mention that `allowed_mentions` suppressed appears only in the content.
    is_in_content = any(token in message.content for token in _list_mention_tokens(bot_id, guild))
    return is_in_content or any(user.id == bot_id for user in users)


def _list_mention_tokens(bot_id: str, guild: Guild) -> list[str]:
    """The bot's managed role has the bot's name, so autocomplete offers both."""
    role_id = guild.bot_role_ids.get(bot_id)
    return [f"<@{bot_id}>", f"<@!{bot_id}>", *([f"<@&{role_id}>"] if role_id else [])]


def _translate_create(message: Message, bot_id: str, guild: Guild) -> Incoming:
    incoming = _translate_message(message, bot_id, guild)
    if message.flags & LOADING:  # Another bot's deferred response, whose content arrives in an update.
        return replace(incoming, event_id=f"{message.id}:loading", kind="other")
    if message.flags & _IS_CROSSPOST:
        return incoming
    # Only what the sender typed can be a command, not an embed or a forwarded message.
    typed = parse_command(replace(incoming, body=Body(message.content)), *_list_mention_tokens(bot_id, guild))
    return replace(typed, body=incoming.body, arguments=decode_tokens(typed.arguments, message.mentions, guild))


def _translate_update(message: Message, bot_id: str, guild: Guild) -> Incoming:
    if message.interaction_metadata is not None and message.edited_timestamp is None:
        # If the response was not deferred, this is deduplicated against its creation.
        return _translate_create(message, bot_id, guild)
    incoming = _translate_message(message, bot_id, guild)
    # A pin or a link embed also causes an update, but does not change `edited_timestamp`.
    is_edited = message.edited_timestamp is not None and incoming.kind == "message"
    return replace(incoming, event_id=f"{message.id}:{message.edited_timestamp}", kind="edit" if is_edited else "other")


def _translate_reaction(reaction: _Reaction, sequence: int | None, bot_id: str) -> Incoming:
    emoji = reaction.emoji.name or reaction.emoji.id
    event_id = f"{reaction.message_id}:{reaction.user_id}:{emoji}:{sequence}"
    target = _create_target(reaction.channel_id, reaction.guild_id)
    sender, is_own = _create_sender(reaction.member.user or User(reaction.user_id)), reaction.user_id == bot_id
    return Incoming(event_id, "reaction", target, sender, platform_id=reaction.message_id, value=emoji, own=is_own)


def _translate_interaction(interaction: _Interaction, guild: Guild) -> Incoming:
    data, user = interaction.data, interaction.member.user or interaction.user
    target = _create_target(interaction.channel_id, interaction.guild_id)
    if interaction.context == _PRIVATE_CHANNEL:
        target = replace(target, kind="group")
    sender = _create_sender(user) if user else None
    # These files belong to no message, so they are downloaded from their URLs.
    files = tuple(
        create_remote_attachment(file.filename, file.content_type, file.size, {"url": file.url})
        for file in data.resolved.attachments.values()
    )
    incoming = Incoming(interaction.id, "other", target, sender, timestamp=get_snowflake_time(interaction.id))
    if interaction.type == COMMAND:
        return _translate_command(incoming, data, files, guild)
    if interaction.type not in (COMPONENT, MODAL_SUBMIT):
        return incoming
    message = interaction.message
    return replace(
        incoming,
        kind="action",
        body=Body(join_lines(*_format_inputs(data)), plain=True, attachments=files),
        platform_id=message.id if message and not message.flags & EPHEMERAL else None,
        value=",".join(data.values) or data.custom_id,
    )


def _translate_command(
    incoming: Incoming, data: _InteractionData, files: tuple[Attachment, ...], guild: Guild
) -> Incoming:
    if message := data.resolved.messages.get(data.target_id or ""):
        arguments, files = format_message(message, guild), list_attachments(message)
        text = join_lines(f"/{data.name}", format_forwarded(arguments, message.author.name))
    else:
        arguments = data.target_id or " ".join(_flatten_options(data.options))
        arguments = decode_tokens(arguments, data.resolved.users.values(), guild)
        text = f"/{data.name} {arguments}".rstrip()
    return replace(
        incoming,
        kind="command",
        body=Body(text, plain=True, attachments=files),
        reply_to=message.id if message else None,
        value=data.name.lower(),
        arguments=arguments,
        mentioned=True,
    )


def _flatten_options(options: Sequence[_Option]) -> Iterator[str]:
    """Yield subcommand names and option values, depth first."""
    for option in options:
        if option.type != _ATTACHMENT_OPTION:
            yield option.name if option.value is None else str(option.value)
        yield from _flatten_options(option.options)


def _format_inputs(data: _InteractionData) -> Iterator[str]:
    """Yield `custom_id: values` for each input of a modal that has a value."""
    files = data.resolved.attachments
    for component in iter_components(data.components):
        values = [value for value in component.values or [component.value] if value not in (None, "")]
        if component.custom_id and values:
            names = [files[value].filename if value in files else value for value in map(str, values)]
            yield f"{component.custom_id}: {', '.join(names)}"


def _create_target(channel: str, guild: str | None) -> Target:
    return Target("direct" if guild is None else "channel", channel, space=guild)


def _create_sender(user: User) -> Sender:
    return Sender(user.id, user.name, user.username or None, user.bot or user.system)
