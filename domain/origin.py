"""Origin tags, which let bots recognise each other's failure notices."""

from typing import Literal

from .value import Value

type FailureCode = Literal["agent_failed_before_reply", "missing_api_key", "model_login_expired"]


class Origin(Value, frozen=True):
    """The fields after `source` are set only for `gateway`, which marks the engine's own operational output."""

    source: Literal["user", "external_bot", "platform", "unknown", "gateway"]
    schema_version: Literal[1] | None = None
    kind: Literal["gateway_failure"] | None = None
    code: FailureCode | None = None
    echo_policy: Literal["drop_bot_room_echo"] | None = None


def gateway_failure(code: FailureCode = "agent_failed_before_reply") -> Origin:
    """Return the origin tag of a failure notice, which is for people and which other bots should drop."""
    return Origin("gateway", 1, "gateway_failure", code, "drop_bot_room_echo")


def is_failure_echo(origin: Origin | None, *, from_bot: bool, is_group_chat: bool) -> bool:
    """Return whether a message is a bot's failure notice in a group chat. The text is not considered."""
    tag = origin and (origin.source, origin.kind, origin.echo_policy)
    return from_bot and is_group_chat and tag == ("gateway", "gateway_failure", "drop_bot_room_echo")
