"""Keeps the backslashes of formulas, Windows paths and regular expressions from being parsed as escapes.

No rule matches the output of `escape`, which writes an entity wherever a backslash escape would match one.
"""

import re
import string
from functools import partial

from .placeholders import Placeholders
from .segments import replace_segments

_NEWLINE = r"\n(?![ \t]*\n)"
_DOLLAR_FORMULA = re.compile(
    rf"\$(?<![\w\\$]\$)(?:\$(?P<display>(?:[^`$\n]|{_NEWLINE})++)\$\$"
    r"|(?![\s*])(?P<dollars>[^`$\n]++)(?<![\s\\])\$(?![A-Za-z0-9]))"
)
_BACKSLASH_FORMULA = re.compile(
    r"\\(?<![A-Za-z0-9\\]\\)(?:\((?P<parentheses>(?:[^`\\\n]|\\[^()`\n])++)\\\)"
    rf"|\[(?P<brackets>(?:[^`\\\n]|\\[^\[\]`]|{_NEWLINE})++)\\\])"
)
_FORMULA = re.compile(f"{_DOLLAR_FORMULA.pattern}|{_BACKSLASH_FORMULA.pattern}")
_FORMULA_SYNTAX = re.compile(r"(?<!\\)[_^=+{|<>]|(?<!\\)\\[A-Za-z]|\A\s")
_FORMULA_LINE = re.compile(r"[^\s>].*")

_BACKSLASH = re.compile(r"\\")
_WORD = re.compile(r"(?<!\S)(?:\W?[A-Z]:\\(?:\S*\w (?=[A-Z(])){1,4}\S*|[^\s\\]*+\\\S*)")
"""A word with a backslash. A Windows path may have spaces, as in `Program Files`."""
_LITERAL_WORD = re.compile(
    r"\\[^\W_]"  # A backslash that escapes nothing.
    r"|\A[^\w\\]?(?:(?:[A-Z]:|\.\.?|(?<!~)~|%\w+%)\\[*_.$][\w.]|\^|\.[*+]\\|s/|¯\\_\(|\\\Z)"  # A prefix.
    r"|\(\?|\w-\w\]|[A-Za-z]\$['\"/]?\Z"  # Syntax of a regular expression.
)
_ESCAPED_WORD = re.compile(
    r"[*_~(\[]*+(?!\\\\\w{2,}+(?!\\))"  # `\\server` is a host.
    r"(?:[^!-/:-@\[-`{-~]|&#\d++;|\\[!-/:-@\[-`{-~])++[*_~)\].,:;!?]*+"
)
"""A word with every punctuation character escaped, as in format 1 ledgers, apart from any syntax around it."""
_COMMAND = re.compile(r"\\(?<!\\\\)[A-Za-z]")
"""In a text that has one, such as `\\frac`, backslashes are not escaped."""
_LITERAL_SYNTAX = re.compile(
    r"\\(?!`)(?:(?!\*\*)[!-/:-@\[-`{-~])?"  # What follows is literal too, unless it may end code or bold.
    r"|(?<=[^*(])\*(?!\*|[.,;:!?)]*+\Z)"  # An asterisk inside the word.
)


def hide_formulas(text: str, placeholders: Placeholders) -> str:
    """Return `text` with placeholders for the LaTeX in `$…$`, `$$…$$`, `\\(…\\)` and `\\[…\\]`."""

    def hide_formula(match: re.Match[str]) -> str:
        content = match[match.lastgroup or 0]
        is_variable = len(content) == 1 and content in string.ascii_letters and match.lastgroup != "brackets"
        is_formula = match["display"] or is_variable or _FORMULA_SYNTAX.search(content) or match[0].startswith("$\\{")
        if not is_formula or "](" in content:
            return match[0]
        return _FORMULA_LINE.sub(placeholders.replace_match, match[0])

    return (_FORMULA if _BACKSLASH_FORMULA.search(text) else _DOLLAR_FORMULA).sub(hide_formula, text)


def hide_backslashes(text: str, placeholders: Placeholders) -> str:
    """Return `text` with placeholders for the backslashes of each word that is a path or a regular expression."""

    has_command = _COMMAND.search(text) is not None

    def hide_in_word(match: re.Match[str]) -> str:
        word = match[0]
        unpaired = word.replace("\\\\", "//")
        if "\\" in unpaired:
            is_literal = _LITERAL_WORD.search(unpaired) is not None
        else:
            is_literal = has_command or not _ESCAPED_WORD.fullmatch(word)
        return _LITERAL_SYNTAX.sub(placeholders.replace_match, word) if is_literal and "&#92;" not in word else word

    return replace_segments(text, _BACKSLASH, "\n", partial(_WORD.sub, hide_in_word))
