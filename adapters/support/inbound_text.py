"""The text of inbound content that has none of its own, in the same form on every platform."""

from collections.abc import Iterable


def format_content(label: str, *details: object) -> str:
    """Return `[label: detail, detail]`, without the details that are None or empty."""
    text = ", ".join(str(detail) for detail in details if detail not in (None, ""))
    return f"[{label}: {text}]" if text else f"[{label}]"


def format_location(latitude: object, longitude: object, name: str | None = None, address: str | None = None) -> str:
    return format_content("Location", name, address, latitude, longitude)


def format_contact(name: str | None, phone_numbers: Iterable[str] = (), emails: Iterable[str] = ()) -> str:
    return format_content("Contact", name, *phone_numbers, *emails)


def format_sticker(description: str | None = None) -> str:
    """`description` is the sticker's emoji, name or keywords."""
    return format_content("Sticker", description)


def format_poll(question: str, options: Iterable[str]) -> str:
    return format_content("Poll", question, *options)


def format_forwarded(text: str, author: str | None = None) -> str:
    """Return the `text` of a message that the sender forwarded or shared, under a line that names its `author`."""
    return join_lines(format_content("Forwarded", author), text)


def format_action(sender_name: str, text: str) -> str:
    """Return what the sender wrote as `/me text`."""
    return f"* {sender_name} {text}"


def join_lines(*texts: str | None) -> str:
    """Return the `texts` that are not empty, one after another on separate lines."""
    return "\n".join(filter(None, texts))


def get_utf16_prefix(text: str, length: int) -> str:
    """Return the first `length` UTF-16 units of `text`, such as a mention whose length a platform reports."""
    return text.encode("utf-16-le", "replace")[: 2 * length].decode("utf-16-le", "ignore")
