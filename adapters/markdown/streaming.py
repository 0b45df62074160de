"""Markdown that is still being streamed: splitting off stable segments, and closing incomplete syntax at the end."""

import re

from .boundaries import find_grapheme_start, find_split_points
from .emphasis import LITERAL_ASTERISKS
from .preprocessor import BARE_URL
from .spoilers import SPOILER_OPENER

_FENCE_LINE = re.compile(r"^ {0,3}(`{3,}|~{3,})(.*)$", re.MULTILINE)
_LANGUAGE = re.compile(r"[\w+#.-]*", re.ASCII)
_PARAGRAPH = re.compile(r"\n[ \t\r]*\n(?=\S)")


def split_segment(text: str, min_length: int, max_length: int) -> tuple[str, str] | None:
    """Return the first segment of `text` and the rest, or None until text follows a complete segment.

    The split is at the first paragraph break outside code after `min_length` characters. If there is none within
    `max_length`, it is at a line, sentence or word boundary, and an open code fence is reopened in the rest. A
    spoiler moves to the rest, or is closed and reopened if it is longer than a segment.
    """
    if len(text) <= min_length:
        return None
    window = text[: max_length + 1]
    code_blocks = _find_code_blocks(window)
    for boundary in _PARAGRAPH.finditer(window, min_length):
        if _get_open_fence(code_blocks, boundary.start()) is None:
            return text[: boundary.start()], text[boundary.end() :]
    if not text[max_length : max_length + 256].strip():
        return None
    index = _find_split_index(window, max_length)
    fence = _get_open_fence(code_blocks, index)
    if fence is None and (opener := _find_open_spoiler(window, index)) is not None:
        if text[:opener].strip():
            return text[:opener], text[opener:]
        if text[opener + 2 : (end := _find_split_index(window, max(2, max_length - len("||"))))].strip():
            return text[:end].rstrip() + "||", "||" + text[end:].lstrip()
    # The rest must be shorter than `text`, however long the fence is.
    return text[:index], (f"{fence}\n" if fence and len(fence) < index // 2 else "") + text[index:]


def _find_split_index(window: str, max_length: int) -> int:
    index = next(find_split_points(window, max_length // 2, max_length - 1), max_length)
    index = find_grapheme_start(window, 0, index) or index
    if index > 1 and (index - len(window[:index].rstrip("\\"))) % 2:
        # An escaped character stays with its backslash.
        index -= 1
    return index


def _find_open_spoiler(text: str, index: int) -> int | None:
    """Return the start of the spoiler that a split at `index` would reveal, or None."""
    opener = text.rfind("||", 0, index)
    is_open = opener >= 0 and _SPOILER_OPENER.match(text, opener) and not _PARAGRAPH.search(text, opener, index)
    # A closer that follows punctuation also matches the opener's pattern.
    return opener if is_open and text.count("||", text.rfind("\n\n", 0, opener) + 1, opener) % 2 == 0 else None


def _find_code_blocks(text: str) -> list[tuple[int, int, str]]:
    """Return each code block's start, its end, and a line that reopens it."""
    code_blocks = []
    opening = None
    for line in _FENCE_LINE.finditer(text):
        if opening is None:
            opening = None if line[1][0] == "`" and "`" in line[2] else line
        elif line[1].startswith(opening[1]) and not line[2].strip():
            code_blocks.append((opening.end(), line.end(), _build_reopening_line(opening)))
            opening = None
    if opening is not None:
        code_blocks.append((opening.end(), len(text) + 1, _build_reopening_line(opening)))
    return code_blocks


def _build_reopening_line(opening: re.Match[str]) -> str:
    """An info string that is not a language is shown as content, so it must not be repeated."""
    return opening[1] + (opening[2].strip() if _LANGUAGE.fullmatch(opening[2].strip()) else "")


def _get_open_fence(code_blocks: list[tuple[int, int, str]], position: int) -> str | None:
    return next((line for start, end, line in code_blocks if start <= position < end), None)


_FENCE = re.compile(r"((?:[ \t>]|[-+*] |\d{1,9}[.)] )*+)(`{3,}+(?!.*`)|~{3,})(.*)")
_NEW_BLOCK = re.compile(r"[ \t>]*+(?:$|[-+*] |\d{1,9}[.)] |#{1,6} |\|)")
_ONLY_MARKERS = re.compile(r"[\s>#*_~`+=|:-]*")
_TOKEN = re.compile(rf"\\.|\\\Z|<?{BARE_URL}>?|`+|\*+|_+|~+|!?\[|\]\(?|\|\|", re.DOTALL)
_SPOILER_OPENER = re.compile(SPOILER_OPENER)
_TARGET = re.compile(r"(?:[^()\s]|\([^()\s]*+\)?)*+(?: +\"[^\"\n]*+\"?)?")


def close_partial_markdown(text: str) -> str:
    """Return `text` with an open fence, style, spoiler or code span closed, and a partial link reduced to its label."""
    fence = line_prefix = ""
    block_start = offset = 0
    for line in text.split("\n"):
        match = _FENCE.match(line)
        end = offset + len(line)
        if fence and ">" in line_prefix and not line.lstrip().startswith(">") and end < len(text):
            fence, block_start = "", offset
        if match and not fence:
            fence, line_prefix = match[2], re.sub(r"[^>\t]", " ", match[1])
        elif match and match[2].startswith(fence) and not match[3].strip():
            fence, block_start = "", end
        elif not fence and _NEW_BLOCK.match(line) and (line or end < len(text)):
            block_start = offset
        offset = end + 1
    head, newline, last = text.rpartition("\n")
    if fence:
        # The last line may be an incomplete closing fence.
        if newline and len(last.strip(" \t>")) < len(fence) and not last.strip(" \t>" + fence[0]):
            text = head
        return f"{text}\n{line_prefix}{fence}"
    if last.strip() and _ONLY_MARKERS.fullmatch(last) and block_start < len(text):
        text = head + newline
    return text[:block_start] + _close_inline(text[block_start:])


def _close_inline(text: str) -> str:
    styles: list[str] = []
    brackets: list[re.Match[str]] = []
    position = 0
    stop = len(text.rstrip())
    code_closer = ""
    while token := _TOKEN.search(text, position, stop):
        lexeme, position = token[0], token.end()
        if lexeme[0] == "`":
            if closer := re.compile(f"(?<!`){lexeme}(?!`)").search(text, position):
                position = closer.end()
                continue
            stop = len(text[:stop].rstrip("`").rstrip())
            stop, code_closer = (stop, lexeme) if stop > position else (token.start(), "")
            break
        if literal := LITERAL_ASTERISKS.match(text, token.start()):
            position = literal.end()
        elif lexeme == "||":
            if "||" in styles:
                styles.remove(lexeme)
            elif position < stop and _SPOILER_OPENER.match(text, token.start()):
                styles.append(lexeme)
        elif lexeme[0] in "*_~":
            if not _track_style(token, styles) and position == stop and lexeme != "~":
                stop = token.start()
        elif lexeme == "\\":
            stop = token.start()
        elif lexeme in ("[", "!["):
            brackets.append(token)
        elif lexeme[0] == "]" and brackets:
            opener = brackets.pop()
            if lexeme == "](" and (target := _TARGET.match(text, position, stop)):
                position = target.end()
                if position == stop:
                    brackets, stop = [opener], token.start()
        elif lexeme[0] == "<" and lexeme[-1] != ">" and position == stop:
            stop = token.start()
    result = text[:stop].removesuffix("|") if "||" in styles else text[:stop]
    if brackets:
        result = result[: brackets[-1].start()] + result[brackets[-1].end() :]
    closers = code_closer + "".join(reversed(styles))
    return result.rstrip() + closers if closers or len(result) < len(text.rstrip()) else text


def _track_style(token: re.Match[str], styles: list[str]) -> bool:
    """Update the stack of open `styles`, and return whether the markers in `token` open or close one."""
    text, markers = token.string, token[0]
    before, after = text[token.start() - 1 : token.start()], text[token.end() : token.end() + 1]
    if before.strip() and styles and styles[-1][0] == markers[0] and not (markers[0] == "_" and after.isalnum()):
        remaining_count = len(markers)
        while remaining_count and styles and styles[-1][0] == markers[0]:
            opener = styles.pop()
            if len(opener) > remaining_count:
                styles.append(opener[remaining_count:])
            remaining_count = max(0, remaining_count - len(opener))
        return True
    # A lone marker inside a word is more often arithmetic or a name than the start of a style.
    inside_word = before.isalnum() and (len(markers) == 1 or markers[0] == "_")
    if after.strip() and not inside_word and markers != "~" and len(markers) <= 3:
        styles.append(markers)
        return True
    return False
