import json
import re
import string
import textwrap
import time
from base64 import b64encode, urlsafe_b64encode
from html import escape
from random import Random
from timeit import timeit
from urllib.parse import quote, quote_plus

import pytest

from sendledger.adapters.support.redaction import MAX_INDEXED_TOKENS, Secrets, redact_all

TOKEN = "1234567890:AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw"
ALPHABETS = [string.ascii_letters + string.digits + extra for extra in ("", "-_:.", "+/=", "&<>\"'\\% é密🔑")]
ESCAPES = {
    "verbatim": str,
    "percent": lambda text: quote(text, safe=""),
    "form": quote_plus,
    "percent_lowercase": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "html": escape,
    "html_decimal": lambda text: "".join(f"&#{ord(character)};" for character in text),
    "html_hex": lambda text: "".join(f"&#x{ord(character):X};" for character in text),
    "json": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "json_unicode": lambda text: re.sub("(....)", r"\\u\1", text.encode("utf-16-be").hex()),
    "bytes_repr": lambda text: repr(text.encode())[2:-1],
}


def generate_secret(random):
    return "".join(random.choices(random.choice(ALPHABETS), k=random.randrange(24, 60)))


def count_visible(redacted):
    assert redacted.startswith("(before)") and redacted.endswith("(after)") and "[redacted]" in redacted
    return len(redacted.replace("[redacted]", "").replace("\n", "")) - len("(before)(after)")


@pytest.mark.parametrize("outer", ESCAPES)
def test_secret_is_redacted_under_two_escape_layers_and_line_wrapping(outer):
    random = Random(outer)
    for inner in list(ESCAPES) * 5:
        secret = f"a{generate_secret(random)}z"
        encoded = ESCAPES[outer](ESCAPES[inner](secret))
        wrapped = "\n".join(textwrap.wrap(encoded, random.choice([7, 64, 10_000]), drop_whitespace=False))
        assert count_visible(Secrets([secret]).redact(f"(before){wrapped}(after)")) == 0, (inner, secret)


@pytest.mark.parametrize("encode", [b64encode, urlsafe_b64encode])
@pytest.mark.parametrize("offset", range(3))
def test_base64_is_redacted_at_every_alignment(encode, offset):
    random = Random(offset)
    for _ in range(30):
        secret = generate_secret(random)
        encoded = encode(b"x" * offset + secret.encode() + b"yy").decode()
        for text in encoded, quote(encoded, safe=""), "\n".join(textwrap.wrap(encoded, 16)):
            redacted = Secrets([secret]).redact(f"(before){text}(after)")
            # What remains encodes the neighbouring bytes, and the padding.
            assert count_visible(redacted.replace("%3D", "").replace("=", "").replace("%2B", "+")) <= 7, secret


def test_any_part_of_twelve_characters_is_redacted():
    random = Random(0)
    for _ in range(200):
        secret = "".join(random.choices(ALPHABETS[1], k=50))
        start = random.randrange(38)
        part = random.choice(list(ESCAPES.values()))(secret[start : random.randrange(start + 12, 51)])
        assert count_visible(Secrets([secret]).redact(f"(before){part}(after)")) == 0, secret


@pytest.mark.parametrize(
    ("secret", "text", "expected"),
    [
        (TOKEN, f"/bot{TOKEN[:16]}...", "/bot[redacted]..."),
        (TOKEN, f"key {TOKEN[11:]} is bad", "key [redacted] is bad"),
        (TOKEN, f"key {TOKEN[11:20]}", "key [redacted]"),
        (TOKEN, TOKEN.encode().hex(), "[redacted]"),
        ("password", "the pass%77ord", "the [redacted]"),
        ("p&ss", "it is p&amp;ss", "it is [redacted]"),
    ],
)
def test_parts_and_short_secrets_are_redacted(secret, text, expected):
    assert Secrets([secret]).redact(text) == expected


@pytest.mark.parametrize(
    ("secret", "text"),
    [
        (TOKEN, "@bot (id 1234567890)"),
        ("1234567890123456789:AAHdqTcvCH1vGWJxfSeo", "bot (id 1234567890123456789)"),
        ("password-8f3k2", "wrong password for this user"),
        ("test", "cannot delete stream"),
        (TOKEN, 'a+b &amp; 100% of "C:\\new" <br> %41 \\u00e9 &#99999999; \ud800\n\tend'),
    ],
)
def test_ordinary_text_is_unchanged(secret, text):
    assert Secrets([secret]).redact(text) == text


def test_an_old_token_is_still_redacted_verbatim():
    secrets, random = Secrets(), Random(0)
    tokens = [generate_secret(random) for _ in range(MAX_INDEXED_TOKENS + 2)]
    for token in tokens:
        secrets.add(token)
    assert {secrets.redact(token) for token in tokens} == {"[redacted]"}


@pytest.mark.parametrize("pattern", ["%25", "&amp;", "\\", "&a", "a", " ", TOKEN[:20]])
def test_redaction_time_is_linear(pattern):
    secrets = Secrets([TOKEN, "a" * 30])

    def measure_seconds(length):
        text = pattern * (length // len(pattern))
        # `timeit` disables the garbage collector, and `thread_time` excludes the other threads.
        return timeit(lambda: secrets.redact(text), timer=time.thread_time, number=1)

    # Quadratic time would be 256 times as long.
    assert measure_seconds(80_000) < 80 * max(measure_seconds(5_000), 0.002)


def test_redact_all_equals_each_redaction_in_turn():
    random = Random(0)
    values = [generate_secret(random)[:length] for length in (5, 9, 24, 60) * 3]
    all_secrets = [Secrets(), *(Secrets([value]) for value in values)]
    encodings = [*ESCAPES.values(), lambda text: b64encode(text.encode()).decode(), lambda text: text[:14]]
    for encode in encodings * 3:
        expected = text = " and ".join(map(encode, random.sample(values, 3)))
        for secrets in all_secrets:
            expected = secrets.redact(expected)
        assert redact_all(all_secrets, text) == expected != text
