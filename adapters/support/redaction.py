"""Keeps credentials out of events, logs and errors, also when they are encoded or truncated.

The text is unescaped one layer at a time. Each layer is searched for fixed-length substrings of each secret and of its
base64 and hexadecimal encodings, so the time is linear in the length of the text.
"""

import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Collection, Iterable, Iterator
from secrets import token_bytes

from .unescaping import unescape_layers

MIN_FRAGMENT_LENGTH = 8
"""A shorter part of a secret cannot be distinguished from ordinary text."""
MAX_WORD_LENGTH = 11
"""A part of a secret up to this length is kept if it is an ordinary word or number, such as `password`."""
MAX_INDEXED_TOKENS = 16
"""Bounds the index. Secrets added before the latest ones, which are expired tokens, are only matched verbatim."""

_MIN_ENCODED_LENGTH = 6
_PLACEHOLDER = "[redacted]"
_WORDS = re.compile(r"[\W_]*(?:(?:[A-Z]?[a-z]+|[A-Z]+|\d+)(?:[\W_]+|\Z))*")
_ACCOUNT_ID_PREFIX = re.compile(r"\d+:(?=.{16})")
"""A token of the form `123456:key` starts with the bot's public id."""


class Secrets:
    """The credentials of one channel, which `redact` removes from a text."""

    def __init__(self, secrets: Iterable[str | None] = ()) -> None:
        self._configured = list(filter(None, secrets))
        self._added: list[str] = []
        self._index: _FragmentIndex | None = None
        self.key = "\0".join(sorted(self._configured)).encode(errors="replace") or token_bytes()
        """The signing key. Without credentials it is random, and specific to this process."""

    @property
    def values(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The configured secrets and the added ones. Instances with equal values redact the same text."""
        return tuple(self._configured), tuple(self._added)

    def add(self, secret: str) -> None:
        """Also redact `secret`, a credential that was obtained at run time, such as an access token."""
        if secret:
            self._added = [*(added for added in self._added if added != secret), secret]
            self._index = None

    def redact(self, text: str) -> str:
        """Return `text` with each secret, and each recognisable encoding or fragment of one, replaced."""
        if not (self._configured or self._added):
            return text
        for secret in self._added[:-MAX_INDEXED_TOKENS]:
            text = text.replace(secret, _PLACEHOLDER)
        mask = bytearray(len(text))
        for start, end in self._get_index().find_spans(text):
            mask[start:end] = b"\1" * (end - start)
        pieces, position = [], 0
        for span in re.finditer(b"\1+", mask):
            pieces += [text[position : span.start()], _PLACEHOLDER]
            position = span.end()
        return "".join(pieces) + text[position:]

    def __repr__(self) -> str:
        return "Secrets(...)"

    def _may_occur_in(self, layers: _TextLayers) -> bool:
        """Return False only if `redact` would not change the text."""
        if any(secret in layers.texts[0] for secret in (*self._configured, *self._added)):
            return True
        return self._get_index().may_match(layers)

    def _get_index(self) -> _FragmentIndex:
        index = self._index = self._index or _FragmentIndex(self._configured + self._added[-MAX_INDEXED_TOKENS:])
        return index


def redact_all(all_secrets: Collection[Secrets], text: str) -> str:
    """Apply each of `all_secrets`. With many, `text` is unescaped once, and not once for each."""
    if len(all_secrets) == 1:
        return next(iter(all_secrets)).redact(text)
    layers = None
    for secrets in all_secrets:
        layers = layers or _TextLayers(text)
        if secrets._may_occur_in(layers) and (redacted := secrets.redact(text)) != text:
            text, layers = redacted, None
    return text


class _TextLayers:
    def __init__(self, text: str) -> None:
        self.texts = list(dict.fromkeys([text, *(layer.text for layer in unescape_layers(text))]))
        self.fragments = {fragment for layer in self.texts for fragment in _list_fragments(layer)}


class _FragmentIndex:
    def __init__(self, secrets: list[str]) -> None:
        self._secrets = secrets
        self._public_ids = [match[0] for secret in secrets if (match := _ACCOUNT_ID_PREFIX.match(secret))]
        self._fragments: set[str] = set()
        self._short_forms: set[tuple[str, bool]] = set()
        """Forms that are too short to be found by their fragments, and whether each may contain a space."""
        for secret in secrets:
            for form in (layer.text for encoded in _list_encodings(secret) for layer in unescape_layers(encoded)):
                self._fragments.update(_list_fragments(form))
                if 0 < len(form) <= MAX_WORD_LENGTH:
                    self._short_forms.add((form, " " in secret or len(form) >= MIN_FRAGMENT_LENGTH))

    def may_match(self, layers: _TextLayers) -> bool:
        has_short_form = any(form in text for form, _ in self._short_forms for text in layers.texts)
        return has_short_form or not self._fragments.isdisjoint(layers.fragments)

    def find_spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end in `text` of each secret or part of one. The spans can overlap."""
        for secret in self._secrets:
            yield from _find_all(secret, text)
        for layer in unescape_layers(text):
            for start, end in self._find_fragments(layer.text):
                if not self._is_ordinary(layer.text[start:end]):
                    yield layer.locate_span(start, end)
            for form, allows_space in self._short_forms:
                for span in _find_all(form, layer.text):
                    start, end = layer.locate_span(*span)
                    # Otherwise the secret "test" would match "delete stream".
                    if allows_space or " " not in text[start:end]:
                        yield start, end

    def _find_fragments(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield each maximal span that consists of overlapping fragments."""
        start = end = 0
        for position, fragment in enumerate(_list_fragments(text)):
            if fragment in self._fragments:
                if position >= end:
                    if end:
                        yield start, end
                    start = position
                end = position + MIN_FRAGMENT_LENGTH
        if end:
            yield start, end

    def _is_ordinary(self, match: str) -> bool:
        is_word = len(match) <= MAX_WORD_LENGTH and _WORDS.fullmatch(match) is not None
        return is_word or any(match in public_id for public_id in self._public_ids)


def _find_all(substring: str, text: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (start := text.find(substring, end)) >= 0:
        yield start, (end := start + len(substring))


def _list_fragments(text: str) -> Iterator[str]:
    return (text[start : start + MIN_FRAGMENT_LENGTH] for start in range(len(text) - MIN_FRAGMENT_LENGTH + 1))


def _list_encodings(secret: str) -> set[str]:
    data = secret.encode(errors="replace")
    encodings = {data.hex(), data.hex().upper()}
    for encode in b64encode, urlsafe_b64encode:
        for offset in range(3):
            # Only the characters that do not depend on the bytes before and after the secret.
            encodings.add(encode(bytes(offset) + data).decode()[(offset * 4 + 2) // 3 : (offset + len(data)) * 4 // 3])
    # Latin-1 is how UTF-8 appears after a server has decoded it with the wrong character set.
    return {secret, data.decode("latin-1"), *(encoded for encoded in encodings if len(encoded) >= _MIN_ENCODED_LENGTH)}
