import pytest

from sendledger.adapters import Body, Incoming
from sendledger.adapters.support.inbound_events import parse_command


@pytest.mark.parametrize(
    ("text", "expected"),
    [("/Go  far away ", ("go", "far away")), ("@bot !go", ("go", "")), ("/usr/bin", (None, "")), ("!!", (None, ""))],
)
def test_command_starts_with_slash_or_exclamation_mark(text, expected):
    incoming = parse_command(Incoming("1", "message", body=Body(text)), "@bot")
    assert (incoming.value, incoming.arguments) == expected
    assert incoming.kind == ("command" if expected[0] else "message")
