"""Parsing and encoding of IRC protocol lines."""

import re
from typing import NamedTuple

from ...domain.failure import FailureKind

# The length limits reserve space for the text in a relayed line.
NICK = re.compile(r"[A-Za-z\[-`{-}][0-9A-}-]{0,29}")
CHANNEL = re.compile(r"[#&][^\x00-\x20,:]+")
ACCOUNT_PREFIX = "account:"  # A nick cannot contain a colon, so it cannot impersonate an account.
MAX_CHANNEL_BYTES = 50
MAX_TEXT_BYTES = 340  # 512, minus CRLF and the longest `:nick!user@host PRIVMSG target :` prefix.
FORMATTING = re.compile(r"\x03(?:\d\d?(?:,\d\d?)?)?|\x04(?ai:[\da-f]{6}(?:,[\da-f]{6})?)?|[\x02\x0f\x11\x16\x1d-\x1f]")
_UNSAFE_CHARACTERS = re.compile(r"[\x00\x01\r\n]")
_CASEMAPPINGS = {
    "ascii": {code: code + 32 for code in range(ord("A"), ord("Z") + 1)},
    "rfc1459": {code: code + 32 for code in range(ord("A"), ord("^") + 1)},
}
_NUMERICS: dict[FailureKind, str] = {
    "rate_limit": "263 439 707",
    "not_found": "401 403",
    "invalid_payload": "407 411 412 417 461",
}
_KIND_BY_FAIL_CODE: dict[str, FailureKind] = {
    "RATE_LIMITED": "rate_limit",
    "TEMPORARILY_UNAVAILABLE": "transient",
    "INVALID_TARGET": "not_found",
    "INVALID_UTF8": "invalid_payload",
    "INVALID_PARAMS": "invalid_payload",
    "NEED_MORE_PARAMS": "invalid_payload",
}


class Line(NamedTuple):
    tags: dict[str, str]
    nick: str
    command: str
    params: list[str]
    raw: str

    def __str__(self) -> str:
        return " ".join([self.command, *self.params])

    @property
    def failure_kind(self) -> FailureKind | None:
        """Unknown errors are `permission`: nearly all of them report a mode that blocks the sender."""
        if self.command == "FAIL":  # IRCv3: `FAIL COMMAND CODE [CONTEXT] :description`.
            return _KIND_BY_FAIL_CODE.get("".join(self.params[1:2]).upper(), "permission")
        for kind, numerics in _NUMERICS.items():
            if self.command in numerics.split():
                return kind
        return "permission" if re.fullmatch(r"[45]\d\d|716", self.command) else None


def parse_line(line: str) -> Line:
    """Parse one line. Tag values are not unescaped, because only ids are read from them."""
    raw, tags, source = line, "", ""
    if line.startswith("@"):
        tags, _, line = line[1:].partition(" ")
    if line.startswith(":"):
        source, _, line = line[1:].partition(" ")
    head, colon, trailing = line.partition(" :")
    command, *params = [word for word in head.split(" ") if word] or [""]
    tag_values = {name: value for name, _, value in (tag.partition("=") for tag in tags.split(";")) if name}
    return Line(tag_values, source.partition("!")[0], command.upper(), [*params, trailing] if colon else params, raw)


def decode_line(data: bytes) -> str:
    """Decode UTF-8, or Windows-1252, which older clients send, if no byte outside ASCII is valid UTF-8."""
    return data.decode("cp1252" if data.decode(errors="ignore").isascii() else "utf-8", errors="replace")


def encode_lines(*lines: str) -> bytes:
    """Encode `lines`, replacing characters that would end a line or start a CTCP request. All writes use this."""
    return "".join(f"{_UNSAFE_CHARACTERS.sub(' ', line)}\r\n" for line in lines).encode()


def fold_case(name: str, casemapping: str = "ascii") -> str:
    return name.translate(_CASEMAPPINGS.get(casemapping, _CASEMAPPINGS["ascii"]))
