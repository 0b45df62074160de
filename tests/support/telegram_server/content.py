"""Validates a message's content, and converts it to the form that the Bot API returns."""

import re

from .fields import create_bad_request, read_flag, read_integer, read_json_field
from .markup import parse_html

REMOVED_CHARACTERS = re.compile(r"[\r\u2028-\u202e\u030a\u0333\u033f]")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b\x0c\x0e-\x1f]")
REPEATED_DIRECTION_MARKS = re.compile(r"[\u200e\u200f](?=[\u200e\u200f])")
BUTTON_ACTIONS = {"callback_data", "url", "web_app", "login_url", "switch_inline_query", "copy_text", "pay"}


def parse_text(fields, name, *, required=False, too_long="message is too long"):
    source, entities_name = str(fields.get(name, "")), "entities" if name == "text" else "caption_entities"
    if len(source.encode()) > 32768:
        raise create_bad_request("text is too long")
    mode = str(fields.get("parse_mode", "")).lower()
    if mode not in ("", "html"):
        raise create_bad_request("unsupported parse_mode")  # Telegram's Markdown modes are not modelled.
    text, entities = parse_html(source) if mode else (source, read_json_field(fields, entities_name, list))
    text, entities = normalize_text(text, entities or [])
    if not text.strip():
        if required:
            raise create_bad_request("text must be non-empty" if source else "message text is empty")
        return {}
    if len(text) > (4096 if name == "text" else 1024):
        raise create_bad_request(too_long if name == "text" else "message caption is too long")
    return {name: text, entities_name: entities} if entities else {name: text}


def parse_rich_message(fields):
    """Only a message of blocks is modelled."""
    blocks = (read_json_field(fields, "rich_message") or {}).get("blocks")
    if not blocks:
        raise create_bad_request("RICH_MESSAGE_EMPTY")
    if any(len(row) > 20 for block in blocks for row in block.get("cells", ())):
        raise create_bad_request("RICH_MESSAGE_TABLE_COLS_TOO_MANY")
    return {"rich_message": {"blocks": blocks}}


def normalize_text(source, entities):
    """Return the text and entities that Telegram stores. Follows `fix_formatted_text` in TDLib."""
    text = REMOVED_CHARACTERS.sub("", CONTROL_CHARACTERS.sub(" ", source))
    text = REPEATED_DIRECTION_MARKS.sub("\u200c", text).rstrip(" \n")
    if not entities:
        return text.lstrip(" \n"), []
    removed_offsets = [count_utf16_units(source[: match.start()]) for match in REMOVED_CHARACTERS.finditer(source)]
    length = count_utf16_units(text)

    def convert_offset(offset):
        return min(offset - sum(removed < offset for removed in removed_offsets), length)

    spans = [
        (item, convert_offset(item["offset"]), convert_offset(item["offset"] + item["length"])) for item in entities
    ]
    spans = [(item, start, end) for item, start, end in spans if start < end]
    trim_count = min([len(text) - len(text.lstrip(" \n")), *(start for _, start, _ in spans)])
    return text[trim_count:], [
        item | {"offset": start - trim_count, "length": end - start} for item, start, end in spans
    ]


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


def parse_location(fields):
    for name in ("latitude", "longitude"):
        if not str(fields.get(name, "")).strip():
            raise create_bad_request(f"{name} is empty")
    location = {"latitude": float(fields["latitude"]), "longitude": float(fields["longitude"])}
    live_period = read_integer(fields, "live_period")
    return location | {"live_period": live_period} if live_period else location


def is_valid_location(location):
    return abs(location["latitude"]) <= 90 and abs(location["longitude"]) <= 180


def parse_keyboard(fields, *, inline_only=False):
    markup = read_json_field(fields, "reply_markup")
    if not markup:
        return {}
    if "inline_keyboard" not in markup:
        if inline_only:
            raise create_bad_request("inline keyboard expected")
        return {}
    rows = markup["inline_keyboard"]
    if sum(map(len, rows)) > 100 or any(len(row) > 8 for row in rows):
        raise create_bad_request("reply markup is too long")
    for button in (button for row in rows for button in row):
        if not button.get("text") or not BUTTON_ACTIONS & button.keys():
            raise create_bad_request(
                "can't parse inline keyboard button: Text buttons are unallowed in the inline keyboard"
            )
        if not 1 <= len(button.get("callback_data", "-").encode()) <= 64:
            raise create_bad_request("BUTTON_DATA_INVALID")
        if not button.get("url", "tg://").startswith(("http://", "https://", "tg://")):
            raise create_bad_request("BUTTON_URL_INVALID")
    return {"reply_markup": markup} if rows else {}


def parse_poll(fields, poll_id):
    question = fields.get("question", "")
    options = [
        item if isinstance(item, str) else item["text"] for item in read_json_field(fields, "options", list) or ()
    ]
    if not question.strip() or len(question) > 300:
        raise create_bad_request("poll question length must be between 1 and 300")
    if not 1 <= len(options) <= 12:
        raise create_bad_request("poll must have between 1 and 12 options")
    if any(not option.strip() or len(option) > 100 for option in options):
        raise create_bad_request("poll options length must be between 1 and 100")
    return {
        "id": poll_id,
        "question": question,
        "options": [{"persistent_id": str(n), "text": text, "voter_count": 0} for n, text in enumerate(options)],
        "total_voter_count": 0,
        "is_closed": read_flag(fields, "is_closed"),
        "is_anonymous": read_flag(fields, "is_anonymous", True),
        "type": "regular",
        "allows_multiple_answers": read_flag(fields, "allows_multiple_answers"),
        "allows_revoting": True,
        "members_only": False,
    }
