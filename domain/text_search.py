"""Splits messages and queries into tokens. Both databases index these tokens, so they find the same messages."""

import re
from collections.abc import Iterator, Sequence
from unicodedata import decimal, normalize

import regex

from .content import Body
from .errors import InvalidInput

type Phrase = tuple[str, ...]
"""Tokens that must be consecutive."""

MAX_QUERY_LENGTH = 512
MAX_TOKEN_LENGTH = 64
MAX_VOCABULARY_BYTES = 1_000_000
"""For the distinct tokens of one message. PostgreSQL rejects a tsvector that has more than 1 MiB of them."""
FIELD_SEPARATOR = "\N{MIDDLE DOT}"
"""A token that no query has, so that no phrase spans two fields."""

_ASCII_WORD = re.compile(r"[a-z0-9]+")
# Korean has spaces, but attaches particles to its words. Line_Break=SA is Thai, Lao, Khmer, Myanmar and others.
_UNSPACED = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=SA}]&&[\p{L}\p{N}]]"
_WORD = regex.compile(
    rf"(?:({_UNSPACED}\p{{M}}{{0,8}})\p{{M}}*)+|(?:[[\p{{L}}\p{{N}}]--{_UNSPACED}]\p{{M}}*)+"
    r"|\p{Extended_Pictographic}|\p{Regional_Indicator}{2}",
    regex.VERSION1,
)
# Accents, keycaps, the vowel marks of Hebrew and Arabic, and invisible characters other than the zero-width space.
# The marks of other scripts, such as Devanagari and Thai, distinguish words.
_IGNORED = regex.compile(
    r"[\u0300-\u036f\u0640\u20e3[\p{Mn}&&[\p{scx=Hebrew}\p{scx=Arabic}]][\p{Default_Ignorable_Code_Point}--\u200b]]+",
    regex.VERSION1,
)
_UNDECOMPOSABLE_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\N{LATIN SMALL LETTER DOTLESS I}": "i", "æ": "ae", "œ": "oe"}
)
_NON_ASCII_DIGIT = re.compile(r"[^\D0-9]")
_INLINE_MARKUP = re.compile(r"\]\([^()\s]{0,2048}\)|[*~`\[]")
_QUERY_TERM = re.compile(r'["“”„]([^"“”„]*)["“”„]?|([^\s"“”„]+)')


def tokenize_text(text: str) -> list[str]:
    """Return the words of `text`, without case and accents.

    In a script without spaces, each character is a token, and so is each pair. A phrase then matches any substring,
    and the pairs keep it selective.
    """
    if text.isascii():
        return [word[:MAX_TOKEN_LENGTH] for word in _ASCII_WORD.findall(text.lower())]
    # NFKD would append the letters of this sign to the preceding word.
    folded = normalize("NFKD", normalize("NFKD", text.replace("™", " ")).casefold())
    folded = _NON_ASCII_DIGIT.sub(lambda digit: str(decimal(digit[0])), folded)
    tokens: list[str] = []
    for match in _WORD.finditer(normalize("NFC", _IGNORED.sub("", folded)).translate(_UNDECOMPOSABLE_LETTERS)):
        previous = ""
        for token in match.captures(1) or [match[0][:MAX_TOKEN_LENGTH]]:
            tokens += [previous + token, token] if previous else [token]
            previous = token
    return tokens


def tokenize_body(body: Body) -> list[str]:
    """Return the tokens of the text, the attachments' names and the poll."""
    tokens: list[str] = []
    for field_tokens in _iter_field_tokens(body):
        tokens += [FIELD_SEPARATOR, *field_tokens] if tokens else field_tokens
    return _limit_vocabulary(tokens)


def parse_query(text: str) -> tuple[Phrase, ...]:
    """Return one phrase for each word and each quotation. A quotation that is not closed extends to the end."""
    if len(text) > MAX_QUERY_LENGTH:
        raise InvalidInput(f"text must have at most {MAX_QUERY_LENGTH} characters, got {len(text):,}")
    phrases = (tuple(tokenize_text(quoted or word)) for quoted, word in _QUERY_TERM.findall(text))
    if not (unique_phrases := tuple(dict.fromkeys(filter(None, phrases)))):
        raise InvalidInput(f"text must contain a letter, a digit or an emoji, got {text!r}")
    return unique_phrases


def has_phrases(tokens: Sequence[str], phrases: Sequence[Phrase]) -> bool:
    joined = f" {' '.join(tokens)} "
    return all(f" {' '.join(phrase)} " in joined for phrase in phrases)


def _iter_field_tokens(body: Body) -> Iterator[list[str]]:
    yield (tokens := tokenize_text(body.text))
    # Markup can be inside a word or a phrase. The source is indexed too, since it has the URLs, and `2*3` is no markup.
    if (visible := _INLINE_MARKUP.sub("", body.text)) != body.text and (other := tokenize_text(visible)) != tokens:
        yield other
    poll_texts = () if body.poll is None else (body.poll.question, *body.poll.options)
    yield from map(tokenize_text, (*(attachment.name for attachment in body.attachments), *poll_texts))


def _limit_vocabulary(tokens: list[str]) -> list[str]:
    size = 0
    for token in dict.fromkeys(tokens) if len(tokens) * 4 * MAX_TOKEN_LENGTH > MAX_VOCABULARY_BYTES else ():
        if (size := size + len(token.encode())) > MAX_VOCABULARY_BYTES:
            return tokens[: tokens.index(token)]
    return tokens
