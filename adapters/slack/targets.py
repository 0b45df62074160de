"""Builds the target of a Slack conversation."""

from ...domain.target import Target
from ..receiver import find_id


def create_target(channel: str, thread: str | None) -> Target:
    if channel.startswith(("D", "U", "W")):
        return Target("direct", channel, thread)
    return Target("thread" if thread else "channel", channel, thread)


def find_target(raw: object) -> Target | None:
    """Return the conversation of a payload, even a malformed one. For an edit, it is that of the edited message."""
    paths = "event.channel", "event.channel.id", "event.channel_id", "event.item.channel", "channel.id", "channel_id"
    if (channel := find_id(raw, *paths, "event.assistant_thread.channel_id", "container.channel_id")) is None:
        return None
    thread = find_id(raw, "event.thread_ts", "event.message.thread_ts", "event.previous_message.thread_ts")
    if thread is None and not channel.startswith("D"):
        thread = find_id(raw, "event.message.ts", "event.deleted_ts", "event.ts")
    return create_target(channel, thread)
