"""Converts between Unicode emoji and the short names that Slack and Mattermost use, such as `+1` and `eyes`."""

import re
from functools import cache

SHORT_NAME_START = r":(?<![\w/]:)(?=(?:[a-z0-9_+-]{1,100}+::){0,30}[a-z0-9_+-]{1,100}+:(?![\w:]))"
"""A `Dialect.mention` pattern that keeps `:name:` literal. It does not match in `12:30:45` or `a::b::c`."""
SKIN_TONES = "🏻🏼🏽🏾🏿"
"""The modifiers of `skin-tone-2` to `skin-tone-6`."""

_REGIONAL_INDICATOR_A = 0x1F1E6
_UNMODIFIED = str.maketrans("", "", SKIN_TONES + "\ufe0f")
_NAME = re.compile(r"(.*?)(?:::skin-tone-([2-6]))?", re.DOTALL)


def remove_modifiers(emoji: str) -> str:
    """Return `emoji` without skin tones and presentation selectors."""
    return emoji.translate(_UNMODIFIED)


@cache
def _load_tables() -> tuple[dict[str, tuple[str, ...]], dict[str, str]]:
    """Return the names by unmodified emoji, and the emoji by name."""
    from emoji import EMOJI_DATA, STATUS  # Imported on first use, because it loads a large table.

    names_by_emoji: dict[str, tuple[str, ...]] = {}
    for emoji, data in EMOJI_DATA.items():
        if data["status"] == STATUS["fully_qualified"] and not set(emoji) & set(SKIN_TONES):
            names_by_emoji[emoji] = tuple(name.strip(":").lower() for name in (*data.get("alias", ()), data["en"]))
            if all(0 <= ord(char) - _REGIONAL_INDICATOR_A < 26 for char in emoji):
                country_code = "".join(chr(ord(char) - _REGIONAL_INDICATOR_A + ord("a")) for char in emoji)
                names_by_emoji[emoji] = (f"flag-{country_code}", *names_by_emoji[emoji])
    # An alias takes precedence over another emoji's Unicode name: `cat` is the cat face.
    emoji_by_name = {names[-1]: emoji for emoji, names in names_by_emoji.items()}
    emoji_by_name |= {name: emoji for emoji, names in names_by_emoji.items() for name in names[:-1]}
    return {
        remove_modifiers(emoji): tuple(name for name in names if emoji_by_name[name] == emoji)
        for emoji, names in names_by_emoji.items()
    }, emoji_by_name


def list_short_names(emoji: str) -> tuple[str, ...]:
    """Return the names of `emoji` without its skin tone, most common first. A platform may accept only some of them.

    Any other text is the name of a custom emoji, and is returned without its colons.
    """
    return _load_tables()[0].get(remove_modifiers(emoji)) or (emoji.strip(":"),)


def get_skin_tone_suffix(emoji: str) -> str:
    """Return Slack's suffix for the first skin tone in `emoji`, such as `::skin-tone-3`, or "" if it has none."""
    return next((f"::skin-tone-{SKIN_TONES.index(char) + 2}" for char in emoji if char in SKIN_TONES), "")


def find_emoji(short_name: str) -> str | None:
    """Return the emoji for `short_name`, which has no outer colons and may have a skin tone suffix, or None."""
    match = _NAME.fullmatch(short_name)
    assert match is not None
    emoji_by_name = _load_tables()[1]
    emoji = emoji_by_name.get(match[1]) or emoji_by_name.get(match[1].replace("-", "_"))
    if emoji is None or match[2] is None:
        return emoji
    return emoji[0] + SKIN_TONES[int(match[2]) - 2] + emoji[1:].removeprefix("\ufe0f")
