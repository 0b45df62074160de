"""Reads the records of a CSV or JSON Lines file."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from ...domain.errors import InvalidInput
from .columns import OPTIONS_BY_COLUMN, Fields, JsonNumber, normalize_name
from .errors import RowErrors, format_list

DEFAULT_ENCODING = "utf-8-sig"
SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 50

_MAX_CELL_LENGTH = 2**31 - 1
_JSON_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=JsonNumber, parse_float=JsonNumber)


class RecordFile:
    """Each iteration reads the source again. A malformed record is added to `errors` and skipped."""

    def __init__(self, name: str, source: bytes | Path, encoding: str, required_columns: Sequence[str]) -> None:
        self.name = name
        self.errors = RowErrors()
        self.columns: dict[str, str] = {}
        """The names read so far, as written, by normalised name."""
        self.used_columns = {"to", "text", *OPTIONS_BY_COLUMN}
        self.header_line = 1
        self._source = source
        self._encoding = encoding
        self._required_columns = required_columns

    def __iter__(self) -> Iterator[tuple[int, Fields]]:
        """Yields each record with the number of its first line."""
        first_line = next((line.lstrip() for line in self._read_lines() if line.strip()), None)
        if first_line is None:
            self.errors.add(1, "the file is empty")
        elif first_line.startswith(("[{", "[\n")):
            self.errors.add(1, "this is a JSON array: JSON Lines has one object per line")
        else:
            yield from self._read_json_lines() if first_line.startswith("{") else self._read_csv()

    def format_columns(self) -> str:
        return format_list(map(repr, self.columns.values())) or "none"

    def _read_lines(self) -> Iterator[str]:
        try:
            with (
                self._source.open(encoding=self._encoding)
                if isinstance(self._source, Path)
                else io.TextIOWrapper(io.BytesIO(self._source), self._encoding)
            ) as file:
                yield from file
        except OSError as error:
            raise InvalidInput(f"cannot read {self.name}: {error.strerror}") from None
        except LookupError:
            raise InvalidInput(f"--encoding {self._encoding!r} is not a known text encoding") from None
        except UnicodeError:
            raise InvalidInput(
                f"{self.name} is not valid {self._encoding.removesuffix('-sig').upper()}: "
                "pass its encoding, as in --encoding cp1252 or --encoding utf-16"
            ) from None

    def _read_json_lines(self) -> Iterator[tuple[int, Fields]]:
        for number, line in enumerate(self._read_lines(), 1):
            if not line.strip():
                continue
            try:
                pairs = _JSON_DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                self.errors.add(number, f"this is not JSON Lines ({getattr(error, 'msg', 'nested too deeply')})")
                continue
            if not isinstance(pairs, tuple):
                self.errors.add(number, "this is not JSON Lines: each line must be one object")
            elif (indexes := self._index_columns(number, [name for name, _ in pairs])) is not None:
                yield number, {name: pairs[index][1] for name, index in indexes.items()}

    def _read_csv(self) -> Iterator[tuple[int, Fields]]:
        # Validation rejects an oversized text later, with the engine's limit.
        csv.field_size_limit(_MAX_CELL_LENGTH)
        if (match := self._find_header()) is None:
            return
        self.header_line, separator, header = match
        if (indexes := self._index_columns(self.header_line, header)) is None:
            return
        names, width = list(map(normalize_name, header)), max(indexes.values()) + 1
        text_indexes = [indexes[name] for name in indexes.keys() & self.used_columns - {"to", *OPTIONS_BY_COLUMN}]
        for number, cells, last_line in self._parse_csv(separator):
            if any(cell.strip() for cell in cells[width:]):
                self.errors.add(number, f"more cells than the header has columns: quote a value with {separator!r}")
            elif any(_splits_sentence(last_line, separator, index) for index in text_indexes):
                self.errors.add(number, f"a value may continue after its {separator!r}: quote it")
            elif any(cell.strip() for cell in cells) and not _is_repeated_header(cells, names):
                yield number, {name: cells[index] if index < len(cells) else "" for name, index in indexes.items()}

    def _find_header(self) -> tuple[int, str, list[str]] | None:
        """The separator is the one that splits a line into the required column names."""
        candidate: list[str] = []
        for number, line in enumerate(islice(self._read_lines(), MAX_HEADER_LINE), 1):
            splits = {sep: next(csv.reader([line], delimiter=sep, skipinitialspace=True)) for sep in SEPARATORS}
            for separator, cells in splits.items():
                if set(map(normalize_name, cells)).issuperset(self._required_columns):
                    return number, separator, cells
            if len(candidate) < 2:
                candidate = max([candidate, *splits.values()], key=len)
        self.columns = {normalize_name(cell): cell.strip() for cell in candidate if cell.strip()}
        names = " and ".join(map(repr, self._required_columns))
        self.errors.add(1, f"JSON Lines must start with an object, and CSV needs a header with {names}")
        return None

    def _index_columns(self, line: int, header: Iterable[str]) -> dict[str, int] | None:
        """Returns None if one of `used_columns` occurs twice."""
        indexes: dict[str, int] = {}
        duplicates = set()
        for index, written_name in enumerate(header):
            if name := normalize_name(written_name):
                self.columns.setdefault(name, written_name.strip())
                if name in indexes:
                    duplicates.add(name)
                indexes[name] = index
        if ambiguous := duplicates & self.used_columns:
            self.errors.add(line, f"the column {self.columns[min(ambiguous)]!r} occurs twice")
            return None
        return indexes

    def _parse_csv(self, separator: str) -> Iterator[tuple[int, list[str], str]]:
        """Yields the number of a record's first line, its cells, and its last line as written."""
        last_line = ""
        lines = (last_line := line for line in islice(self._read_lines(), self.header_line, None))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            number = self.header_line + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                self.errors.add(number, f"a quoted cell is malformed ({error}): write a quote inside one twice")
            else:
                yield number, cells, last_line


def _is_repeated_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    return len(cells) == len(names) and all(normalize_name(cell) == names[index] for index, cell in enumerate(cells))


def _splits_sentence(line: str, separator: str, text_index: int) -> bool:
    """As in `tg:1,Hello, Ann`: a space follows the separator after the text, and not the one before it."""
    if not text_index or '"' in line:
        return False
    text, following = [*line.split(separator)[text_index : text_index + 2], "", ""][:2]
    return text == text.strip() != "" and following.startswith(" ") and not following.isspace()
