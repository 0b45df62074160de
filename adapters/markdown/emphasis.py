"""Tells the `*`, `_` and `~` of identifiers, paths, globs and formulas from the delimiters of a style.

Some are literal wherever they occur, and are hidden before parsing so that they cannot pair with a real delimiter.
The others are judged as a pair, after parsing.
"""

import re

LITERAL_ASTERISKS = re.compile(
    r"""\*(?<![*\\]\*)(?:
        (?=\.[A-Za-z0-9{] | /[0-9])                       # *.py and */5
      | (?<=[A-Za-z0-9]\*)(?=[A-Za-z0-9])                 # a*b
      | (?<=/\*)(?<!\\/\*)(?![\w*])                       # src/*/
      | (?<=\.\*)(?<![^\s^(/=|]\.\*)(?!\*)                # ^.*
      | (?<=\w-\w\]\*)(?!\*)                              # [a-z]*
      | (?<=\(\*)(?=\))                                   # count(*)
      | (?<=\w\(\*)\*?(?=\w+[,)])                         # f(**options)
      | (?=args(?:[,)]|\*\*)) | \*(?=kwargs[,)])          # *args, **kwargs
      | (?<!\S\*)(?:\.\*|\*/\*)(?!\*)                     # *.* and **/*
    )""",
    re.VERBOSE,
)
ERROR_UNDERLINE = re.compile(r"(?<!\S)(?:~++\^|\^~)[~^]*+")
"""The `~~^~~` below a line in a traceback or a compiler's message."""
DUNDER_NAME = re.compile(r"__(?<![A-Za-z0-9_\\]__)(?:[a-z0-9]++(?:_[a-z0-9]++)*+|[A-Z0-9]++(?:_[A-Z0-9]++)*+)__(?!_)")

_ORDINARY_OPENER = re.compile(rb"(?<!\S)\*\*?[A-Za-z0-9]++(?!_)")
_PRODUCT = re.compile(rb"(?<=\d)\*\*?\d")
_OPERATOR = re.compile(rb"(?<=[A-Za-z0-9)])\*\*?\d|(?<=[0-9)])\*[A-Za-z(]|(?<=[A-Za-z0-9)])\*\*\w++[^*]")
_OPERAND = re.compile(rb"[A-Za-z0-9(]")
_ENDS_IN_URL = re.compile(rb"://[\w./?#&=%+~*-]*[/=?&#.]\Z")
_LITERAL_OPENER = re.compile(
    rb"""(?:(?<=/)(?<![*_]/)|(?<=[\w)]\.)|(?<=[=}%]))(?<!\\.).  # dir/_a_ and obj._a_
      | .(?:[,;)\]}] | [.:][^.\w])                          # f(_, _)
      | (?<=')\*[\w.-]+\*'                                  # '*name*'
      | _[^\W_]++_\w | \*_[^\W_]++\* | \*[^\W_]++_\*        # _a_b_, *_test* and *test_*
      | (?<=\S)~ | ~(?![A-Za-z])""",
    re.VERBOSE,
)
_LITERAL_CLOSER = re.compile(rb"(?<=[-/=(\[{])(?<!\\.).|_(?:\.\w|\(|/[^_]| =)|~\w")


def get_literal_delimiter(source: bytes, start: int, end: int, style: str) -> str:
    """Return the delimiter of the `style` element at `source[start:end]` if it is part of the text, or else ''."""
    width = 1 + (style == "Strong" or source.startswith(b"~~", start))
    is_literal: object = width == 1 and _LITERAL_CLOSER.match(source, end - 1)
    if not is_literal and not _ORDINARY_OPENER.match(source, start):
        before, first = source[start - 1 : start], source[start + width : start + width + 1]
        last, after = source[end - width - 1 : end - width], source[end : end + 1]
        is_literal = (
            (width == 1 and _LITERAL_OPENER.match(source, start))
            or (b"/" in (before, first) and b"/" in (last, after) and b"/" in (first, last))
            or (_OPERATOR.match(source, start) and _OPERAND.match(source, end))
            or _PRODUCT.match(source, start)
            or (before in b"/=?&#." and _ENDS_IN_URL.search(source, max(0, start - 256), start))
        )
    return source[start : start + width].decode() if is_literal else ""
