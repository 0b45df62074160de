"""Keeps lines of technical text from being parsed as lists, quotes, rules, headings or tables."""

import re
from functools import partial

from .placeholders import Placeholders, append_sentinel
from .segments import replace_segments

MAX_MISSING_CELLS = 100_000
"""The parser abandons a table in the middle of a row after it has added 2**18 cells to short rows."""

_ORDINARY_START = re.compile(r"\**[A-Za-z]")
_MARKER = r"(?:[-+*]|[0-9]{1,9}[.)])[ \t]"
_CRON_FIELD = r"[ \t]++[0-9*][0-9*,/-]*+"
_LITERAL_LINE_START = re.compile(
    rf"""\n(?=[ \t]*+[-+*>=0-9])(?![ ]*+[-*][ ][A-Za-z\[`])(?:
        (?:[ \t]*+(?:{_MARKER}|>[ \t])){{0,3}}?[ \t]*+(?=
            >(?:>>|>?[=&/.0-9]|_<)                             # >>> x and >= 3
          | \*(?=[^\n]{{0,40}}\*)(?:{_CRON_FIELD}){{3}}(?!\S)  # * 5 * * *
        )
      | [ \t>]*+(?=(?:{_MARKER}[ \t>]*+){{4}})                 # - - - -, which also bounds the nesting in one line
      | (?<=[^\n]\n)(?=[-=]{{1,2}}[ \t]*+(?:\n(?![ ])|\Z))     # Too short for a heading's underline
    )""",
    re.VERBOSE,
)
_LINES = re.compile(r"(?:\n(?![ \t]*+(?:```|~~~))[^\n]++)++")
"""Consecutive lines, up to an empty line or a code fence."""
_DIFF_OR_COMMENT = re.compile(r"\n(?:\+(?![0-9])|@@ |/\*)")
_DIFF_MARKER = re.compile(r"(?<=\n)[-+ ]")
_DELIMITER_ROW = re.compile(r"\n[ \t>]*+(?=[|: \t]*+-)(?=[-: \t]*+\|)([-|: \t]++)(?![^\n])")
_ROW_WITH_CODE = re.compile(r"\n[ \t>]*+\|[^\n`]*+`[^\n]*+")
_CODE = re.compile(r"`[^`]++`")
_PIPE = re.compile(r"(?<!\\)\|")


def hide_line_starts(text: str, placeholders: Placeholders) -> str:
    """Return `text` changed so that the parser reads the start of each line of technical text as text."""
    if "\n" not in text and _ORDINARY_START.match(text):
        return text
    text = "\n" + text
    if _DIFF_OR_COMMENT.search(text):
        hide_diffs = partial(_LINES.sub, partial(_hide_diff_markers, placeholders))
        text = replace_segments(text, _DIFF_OR_COMMENT, "\n\n", hide_diffs)
    text = _LITERAL_LINE_START.sub(append_sentinel, text)
    if "|" in text and _DELIMITER_ROW.search(text):
        text = _ROW_WITH_CODE.sub(partial(_hide_code_pipes, placeholders), text)
        text = replace_segments(text, _DELIMITER_ROW, "\n\n", partial(_LINES.sub, _disable_sparse_table))
    return text[1:]


def _hide_diff_markers(placeholders: Placeholders, lines: re.Match[str]) -> str:
    is_diff = _DIFF_OR_COMMENT.search(lines[0])
    return _DIFF_MARKER.sub(placeholders.replace_match, lines[0]) if is_diff else lines[0]


def _hide_code_pipes(placeholders: Placeholders, row: re.Match[str]) -> str:
    return _CODE.sub(lambda code: _PIPE.sub(placeholders.replace_match, code[0]), row[0])


def _count_cells(row: str) -> int:
    return row.strip("| \t>").replace("\\|", "").count("|") + 1


def _disable_sparse_table(match: re.Match[str]) -> str:
    """Make a table ordinary text if the cells that its short rows lack would outnumber its characters."""
    text = match[0]
    if "|" not in text:
        return text
    column_count = max(map(_count_cells, _DELIMITER_ROW.findall(text)), default=0)
    limit = min(MAX_MISSING_CELLS, len(text))
    if column_count * text.count("\n") <= limit:
        return text
    if sum(max(0, column_count - _count_cells(row)) for row in text.split("\n")[1:]) <= limit:
        return text
    return _DELIMITER_ROW.sub(append_sentinel, text)
