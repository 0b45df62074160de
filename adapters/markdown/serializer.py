"""Serializes any slice of spans as markup that is valid on its own."""

from functools import cache

from msgspec import Struct

from .dialect import Dialect
from .spans import BLOCKS, CODE_KINDS, LIST_KINDS, STYLES, Element, Mark, Span, find_elements, join_texts, remove_marks


class Serialization(Struct, gc=False):
    markup: str
    elements: list[Element]
    """The elements of the spans, even those that `markup` drops."""
    entity_count: int
    """The number of elements in `markup`, other than lists and items."""


def serialize_spans(spans: list[Span], dialect: Dialect) -> Serialization:
    # From the inside out, each element's markup replaces the piece of its first span, and None those of the others.
    pieces = _escape_spans(spans, dialect)
    elements = find_elements(spans)
    entity_count, style_count = len(elements), 0
    for mark, start, end in elements:
        kind, inner = mark.kind, pieces[start]
        if end > start + 1 or inner is None:
            texts = [piece for piece in pieces[start:end] if piece is not None]
            if kind in CODE_KINDS:
                inner = join_texts(spans[start:end])
            else:
                inner = "".join(texts) if kind == "list" or len(texts) == 1 else dialect.join(texts)
            pieces[start:end] = [None] * (end - start)
        elif kind in CODE_KINDS:
            inner = spans[start].text
        if kind in LIST_KINDS:
            entity_count -= 1
            pieces[start] = dialect.item(inner) if kind == "item" else _wrap_list(dialect, mark, spans[start], inner)
        else:
            pieces[start] = markup = wrap_element(dialect, mark, inner)
            if kind in STYLES and markup != inner:
                style_count += 1
    markup = dialect.join([piece for piece in pieces if piece is not None])
    if not style_count or dialect.keeps_styles(markup, style_count):
        return Serialization(markup, elements, entity_count)
    unstyled = serialize_spans(remove_marks(spans, lambda mark: mark.kind in STYLES), dialect)
    return Serialization(unstyled.markup, elements, unstyled.entity_count)


@cache
def _is_context_free(dialect_type: type) -> bool:
    """Return whether the dialect escapes by `escapes` and `line_break` alone, so that it can escape texts together."""
    return all(getattr(dialect_type, name) is getattr(Dialect, name) for name in ("text", "prose", "marker"))


def _escape_spans(spans: list[Span], dialect: Dialect) -> list[str | None]:
    """Return each span's text as prose, or None if block tags replace it. An entry for code is not meaningful."""
    texts: list[str | None] = []
    dialect_type: type = type(dialect)
    if _is_context_free(dialect_type):
        texts += dialect.prose("\0".join([span.text for span in spans]), True).split("\0")
    replaced_indexes = _find_replaced_spans(spans) if dialect.block_tags else ()
    if len(texts) == len(spans):
        for index in replaced_indexes:
            texts[index] = None
    else:
        texts, starts_line = [], True
        for index, span in enumerate(spans):
            text, marks, role = span.text, span.marks, span.role
            if index in replaced_indexes:
                texts.append(None)
            elif role == "marker":
                texts.append(dialect.marker(text))
                starts_line = True
            else:
                texts.append(text if marks and marks[-1].kind in CODE_KINDS else dialect.prose(text, starts_line))
                if ending := text.rstrip(" \t"):
                    starts_line = ending[-1] in "\r\n"
    return texts


def _wrap_list(dialect: Dialect, mark: Mark, first_span: Span, inner: str) -> str:
    """A list that continues from an earlier part starts at the number of its first item in this part."""
    items = first_span.marks[first_span.marks.index(mark) + 1 :]
    return dialect.list_block(inner, int(items[0].detail) if items and items[0].detail else None)


def wrap_element(dialect: Dialect, mark: Mark, inner: str) -> str:
    kind = mark.kind
    if kind == "code":
        return dialect.code(inner)
    if kind == "link":
        return dialect.link(inner, mark.detail)
    if kind in STYLES or kind == "spoiler":
        return dialect.style(kind, inner)
    if kind == "token":
        return mark.detail
    if kind == "code_block":
        return dialect.code_block(inner, mark.detail)
    return dialect.quote(inner) if kind == "quote" else dialect.heading(inner, int(mark.detail))


def _find_replaced_spans(spans: list[Span]) -> set[int]:
    """Return the indexes of the layout spans that block tags make redundant: all but the gaps between inline text."""
    indexes = {index for index, span in enumerate(spans) if span.role != "text"}
    marks = [(), *[span.marks for span in spans], ()]
    for index in [index for index in indexes if spans[index].role == "gap"]:
        before, depth, after = marks[index], len(marks[index + 1]), marks[index + 2]
        follows_block = len(before) > depth and before[depth].kind in BLOCKS
        if not (follows_block or (len(after) > depth and after[depth].kind in BLOCKS)):
            indexes.remove(index)
    return indexes
