"""Validates rows against the channels, each other and the ledger, before any is recorded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, islice
from typing import NamedTuple
from unicodedata import normalize

from ...domain.errors import InvalidInput, KeyReused
from ...messages import Messages
from ...messages.admin.submission import Submitter
from ...messages.draft_spool import DraftSpool
from ...messages.enqueue import PAGE_SIZE
from ...messages.validation import Draft
from .errors import RowErrors
from .rows import Row, hash_options, list_equivalent_rows


class PlannedMessage(NamedTuple):
    line: int
    to: str
    """As written in the file."""
    draft: Draft


class Plan(DraftSpool):
    """The messages of a file. Its drafts are large, so at most one page of them is in memory."""

    def __init__(self, errors: RowErrors, rows: Iterable[Row], create_draft: Callable[[Row], Draft]) -> None:
        super().__init__()
        self.has_ledger = False
        self.lines: list[int] = []
        """The line number of each message."""
        self.recorded_lines: set[int] = set()
        """Rows whose message is in the ledger already."""
        self.duplicate_lines: list[int] = []
        """Rows that are skipped because an earlier row is the same message."""
        self._errors = errors
        self._rows = rows
        self._create_draft = create_draft
        self._written_addresses: dict[int, str] = {}
        """By line, those that differ from their canonical form."""
        self._first_rows: dict[str, tuple[int, int]] = {}
        """During validation, the line and the content hash of each message id."""

    @property
    def message_count(self) -> int:
        return len(self.lines)

    async def validate(self, messages: Messages) -> None:
        """Adds each invalid row to `errors`. Records nothing, and does not create a ledger."""
        submitter = Submitter(messages)
        self.has_ledger = await submitter.has_ledger()
        for page in batched(self._draft_rows(), PAGE_SIZE, strict=False):
            candidates = [draft for _, _, equivalents in page for draft in equivalents]
            matches = iter(await submitter.find_recorded(candidates) if self.has_ledger else ())
            drafts = []
            for row, draft, equivalents in page:
                match = self._select_match(row, list(islice(matches, len(equivalents))))
                if isinstance(match, Draft):
                    draft = match
                if not self._add_distinct_row(row, draft):
                    continue
                drafts.append(draft)
                if match is not None:
                    self.recorded_lines.add(row.line)
                if isinstance(match, KeyReused):
                    self._errors.add(row.line, f"{match}: a new key or key prefix sends it as a new message")
            if drafts:
                self.add_page(drafts)
        self._first_rows.clear()

    def iterate_messages(self) -> Iterator[PlannedMessage]:
        for line, draft in zip(self.lines, chain.from_iterable(self.iterate_pages()), strict=True):
            yield PlannedMessage(line, self._written_addresses.get(line, draft.intent.address), draft)

    def _draft_rows(self) -> Iterator[tuple[Row, Draft, list[Draft]]]:
        """Yields each valid row with its draft, and the drafts as which an earlier run may have recorded it."""
        for row in self._rows:
            with self._errors.capture(row.line):
                draft, equivalents = self._create_draft(row), []
                for other in list_equivalent_rows(row) if self.has_ledger else ():
                    # An adapter may accept an address in only one form.
                    with suppress(InvalidInput):
                        equivalents.append(draft if other == row else self._create_draft(other))
                yield row, draft, equivalents

    def _select_match(self, row: Row, matches: Iterable[Draft | KeyReused | None]) -> Draft | KeyReused | None:
        """Identical rows without a key are separate messages, so each needs a record of its own."""
        for match in matches:
            if match is not None and not (row.has_derived_key and match.id in self._first_rows):
                return match
        return None

    def _add_distinct_row(self, row: Row, draft: Draft) -> bool:
        """Returns False if an earlier row has the id of `draft`."""
        content_hash = hash((normalize("NFC", row.text), hash_options(row.options)))
        first_line, first_hash = self._first_rows.setdefault(draft.id, (row.line, content_hash))
        if first_line == row.line:
            self.lines.append(row.line)
            if row.to != draft.intent.address:
                self._written_addresses[row.line] = row.to
        elif first_hash == content_hash:
            self.duplicate_lines.append(row.line)
        else:
            self._errors.add(
                row.line,
                f"line {first_line} has the same address {row.to!r} and key {draft.intent.key!r}, "
                "with different text or options",
            )
        return first_line == row.line
