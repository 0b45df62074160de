"""Turns a file's records into the address, text and options of each message."""

from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from typing import NamedTuple
from unicodedata import normalize

from ...domain.errors import InvalidInput
from ...messages.admin.submission import list_unicode_forms
from ...messages.options import SendOptions
from .columns import BROADCAST_OPTIONS, SEND_OPTIONS, Fields, parse_options, parse_string
from .records import RecordFile
from .template import fill_template, find_placeholder_columns


class Row(NamedTuple):
    line: int
    to: str
    text: str
    options: SendOptions
    """Only those that the row itself sets."""
    equivalent_keys: tuple[str, ...] = ()
    """The keys under which an earlier run may have recorded the row, in order of precedence. Empty for ASCII."""
    has_derived_key: bool = False


def read_send_rows(file: RecordFile, key_prefix: str | None) -> Iterator[Row]:
    """Gives every row a key. A derived key depends on no line number or format, so sorting does not change it."""
    counts: Counter[str] = Counter()
    written_counts: Counter[str] = Counter()
    prefix = "" if key_prefix is None else f"{key_prefix}:"
    first_rows: dict[str, tuple[int, int]] = {}
    for line, fields in file:
        with file.errors.capture(line):
            to, text = _get_required(fields, "to"), _get_required(fields, "text")
            options = parse_options(fields, SEND_OPTIONS)
            if columns := (find_placeholder_columns(text) & fields.keys()) - file.used_columns:
                raise InvalidInput(
                    f"the text has a placeholder for the column {file.columns[min(columns)]!r}, which only "
                    "`broadcast` fills: use that command, or remove the column to send the braces"
                )
            if (key := options.get("key")) is None:
                content = f"{to}\0{text}"
                digest = _digest_content(normalize("NFC", content))
                options_hash = hash_options(options)
                first_line, first_hash = first_rows.setdefault(digest, (line, options_hash))
                if first_hash != options_hash:
                    # Such rows are told apart by their order alone, so inserting one would send another twice.
                    raise InvalidInput(f"only its options differ from line {first_line}: give each row a 'key'")
                counts[digest] += 1
                key = f"row-{digest}-{counts[digest]}"
                keys = [key]
                if not content.isascii():
                    # Earlier releases derived the key from the content as written, which may have been NFD.
                    written_digest, nfd_digest = map(_digest_content, (content, normalize("NFD", content)))
                    written_counts[written_digest] += 1
                    written_key = f"row-{written_digest}-{written_counts[written_digest]}"
                    keys = [written_key, key, f"row-{nfd_digest}-{counts[digest]}"]
            else:
                keys = list_unicode_forms(key)
            has_derived_key, options["key"] = "key" not in options, prefix + key
            equivalent_keys = tuple(dict.fromkeys(prefix + key for key in keys)) if len(keys) > 1 else ()
            yield Row(line, to, text, options, equivalent_keys, has_derived_key)


def read_broadcast_rows(file: RecordFile, default_text: str, *, plain: bool) -> Iterator[Row]:
    file.used_columns |= find_placeholder_columns(default_text)
    for line, fields in file:
        with file.errors.capture(line):
            to, template = _get_required(fields, "to"), _get_required(fields, "text", default_text)
            options = parse_options(fields, BROADCAST_OPTIONS)
            if template is not default_text:
                file.used_columns |= find_placeholder_columns(template)
            yield Row(line, to, fill_template(template, fields, plain=options.get("plain", plain)), options)


def merge_options(defaults: SendOptions, row_options: SendOptions) -> SendOptions:
    """A row's option replaces the command's, except that tags accumulate."""
    return defaults | row_options | {"tags": [*defaults.get("tags", ()), *row_options.get("tags", ())]}


def hash_options(options: SendOptions) -> int:
    return hash(normalize("NFC", repr(sorted(options.items()))))


def list_equivalent_rows(row: Row) -> list[Row]:
    """Returns `row` with each address and key that it may have had in another Unicode normalisation form."""
    if row.to.isascii() and not row.equivalent_keys:
        return [row]
    variants = [row.options | SendOptions(key=key) for key in row.equivalent_keys] or [row.options]
    return [row._replace(to=to, options=options) for to in list_unicode_forms(row.to) for options in variants]


def _digest_content(content: str) -> str:
    return blake2b(content.encode(errors="surrogatepass"), digest_size=10).hexdigest()


def _get_required(fields: Fields, name: str, default: str = "") -> str:
    if not (value := parse_string(name, fields.get(name)) or default):
        raise InvalidInput(f"{name!r} is missing or empty")
    return value
