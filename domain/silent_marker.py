"""Recognises the marker of a reply that sends nothing, also with the emphasis or punctuation that a model adds."""

import string

_DECORATION = string.whitespace + "*_~`\"'“”.!。"


def is_silent_marker(text: str, marker: str) -> bool:
    """Return whether `text` is `marker`. An empty `marker` matches nothing."""
    return bool(marker) and marker in text and not text.replace(marker, "", 1).strip(_DECORATION)


def may_become_silent_marker(text: str, marker: str) -> bool:
    """Return whether `text`, the start of a stream, is empty or can still become `marker`."""
    starts = (text.strip(), text.lstrip(_DECORATION)) if marker else (text.strip(),)
    return any(marker.startswith(start) for start in starts) or is_silent_marker(text, marker)
