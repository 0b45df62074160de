"""Checks that each message that the troubleshooting page quotes is in the source."""

import re

from tests.system.docs.pages import ROOT

PACKAGES = ("domain", "store", "adapters", "replay", "messages", "ops")
VARIABLE_PATTERN = r"(?:\{.*\}|%[sdr])"
"""A replacement field of an f-string, or a conversion of a log message."""


def find_missing_messages(messages):
    source = "\n".join(path.read_text() for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    patterns = {message: VARIABLE_PATTERN.join(map(re.escape, message.strip("…").split("…"))) for message in messages}
    return [message for message, pattern in patterns.items() if not re.search(pattern, source)]


def test_quoted_messages_are_in_source():
    messages = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    reworded_message = "the environment variable … is missing"
    assert messages
    assert find_missing_messages([*messages, reworded_message]) == [reworded_message]
