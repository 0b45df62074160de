"""`replay`: runs a recording against a bot's present code, and reports what its readers would see differently."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from ...domain.errors import InvalidInput
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...domain.search_filters import Filters
from ...messages import Messages
from ...messages.admin.filters import build_query
from ...messages.client import get_engine
from ..sandbox.crash_descriptions import describe_boundary
from .comparison import Comparison, Difference
from .driver import Driver
from .findings import UNFINISHED, Findings
from .host import Host
from .ledger import LedgerReader
from .selection import Selection
from .sources import Recording, open_recording


@dataclass
class ReplayResult:
    """The differences that `replay` found, and its totals."""

    turn_count: int = 0
    """The number of inbound events that were replayed."""
    conversation_count: int = 0
    """The number of conversations that have such an event."""
    crash_count: int = 0
    """The number of crashes that were simulated."""
    skipped: dict[str, int] = field(default_factory=dict)
    """The number of events that could not be replayed, by reason."""
    skipped_ids: dict[str, list[str]] = field(default_factory=dict)
    """The first five of those events, by reason."""
    changed_arguments: dict[str, int] = field(default_factory=dict)
    """By step name, how often it got a result that was recorded for other arguments."""
    differences: list[Difference] = field(default_factory=list)
    """One for each turn that differs in a conversation."""

    @property
    def is_incomplete(self) -> bool:
        """Whether an event with a recorded outcome was skipped. A running bot's unfinished turns have none yet."""
        return bool(self.skipped.keys() - {UNFINISHED})


def replay(
    messages: Messages,
    source: str | Path | None = None,
    *,
    crash: bool = False,
    run_steps: bool = False,
    allow_skipped: bool = False,
    **filters: Unpack[Filters],
) -> ReplayResult:
    """Replay the conversations of `source` that match `filters` against the handlers of `messages`.

    `source` is an export, a SQLite file or a database URL, by default the bot's own ledger. It is only read. With
    `run_steps`, a step without a recorded result calls its function. With `crash`, each turn is also crashed at each of
    its boundaries. Raises `InvalidInput` for an invalid argument, or if no event can be replayed. Unless
    `allow_skipped`, it also raises that if nothing differs but the result `is_incomplete`.
    """
    result = ReplayResult()
    result.differences.extend(iter_differences(messages, source, filters, result, crash=crash, run_steps=run_steps))
    if result.is_incomplete and not (result.differences or allow_skipped):
        raise InvalidInput(f"the replay is incomplete{_format_skipped(result)}: pass allow_skipped=True to accept that")
    return result


def iter_differences(
    messages: Messages,
    source: str | Path | None,
    filters: Filters,
    totals: ReplayResult,
    *,
    crash: bool,
    run_steps: bool,
) -> Iterator[Difference]:
    """Yield the differences of `replay` by conversation, and set the other fields of `totals`."""
    if not isinstance(messages, Messages):
        raise InvalidInput(f"messages must be a Messages object, got {messages!r}")
    query = build_query(filters)
    ledger = get_engine(messages).sync_store.database if source is None else source
    with open_recording(ledger, needs_deferred_projections=query.reads_deferred_projections) as recording:
        selection, reported = Selection(recording, query), set[tuple[str, str | None]]()
        for crash_number in count() if crash else [0]:
            findings = Findings()
            for difference in _run_pass(messages, recording, selection, findings, crash_number, run_steps=run_steps):
                if (key := (difference.address, difference.inbound_id)) not in reported:
                    reported.update([key] if crash else [])
                    yield _add_crash_note(difference, findings)
            if not crash_number:
                _set_totals(totals, findings)
            elif not findings.crashes:
                return
            totals.crash_count += len(findings.crashes)


def _run_pass(
    messages: Messages,
    recording: Recording,
    selection: Selection,
    findings: Findings,
    crash_number: int,
    *,
    run_steps: bool,
) -> Iterator[Difference]:
    streams = selection.iter_streams()
    if (first := next(streams, None)) is None:
        return
    start_time = first.after.accepted_at if isinstance(first.after, Inbound | Outbound) else 0.0
    with (
        TemporaryDirectory(prefix="sendledger-") as name,
        closing(Host(Path(name), start_time - 1, has_sockets=run_steps)) as host,
    ):
        driver = Driver(messages, recording, host, findings, runs_steps=run_steps, crash_number=crash_number)
        driver.run(chain([first], streams), selection.since)
        replayed = LedgerReader(host.database)
        for address in sorted(driver.matcher.list_addresses_to_compare() | findings.notes.keys()):
            yield from Comparison(
                recording, replayed, findings, driver.matcher.recorded_ids, address
            ).list_differences()


def _add_crash_note(difference: Difference, findings: Findings) -> Difference:
    if not findings.crashes:
        return difference
    boundary = findings.crashes.get(difference.inbound_id or "") or findings.last_crashes.get(difference.address)
    location = "in another conversation" if boundary is None else describe_boundary(boundary)
    return replace(difference, notes=[*difference.notes, f"with a crash {location}"])


def _set_totals(totals: ReplayResult, findings: Findings) -> None:
    totals.turn_count, totals.conversation_count = findings.turn_count, len(findings.addresses)
    totals.skipped, totals.changed_arguments = dict(findings.skipped), dict(findings.changed_arguments)
    totals.skipped_ids = findings.skipped_ids
    if not findings.turn_count:
        raise InvalidInput(f"the selected conversations have no inbound event to replay{_format_skipped(totals)}")


def _format_skipped(totals: ReplayResult) -> str:
    return "".join(
        f"; {count:,} skipped because {reason}, such as {totals.skipped_ids[reason][0]}"
        for reason, count in totals.skipped.items()
    )
