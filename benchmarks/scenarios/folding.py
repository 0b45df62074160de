"""Reading every event back from SQLite and folding it into its message's state."""

from pathlib import Path
from time import perf_counter

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

from sendledger.store import recorder, stream_reader

from .. import sample_text, seed_database
from ..runner import run_in_new_process
from ..scenario import SUBJECT_NAME, Implementation, Metrics, Ratio, Scenario, UpperBound
from ..workload import compute_rate, get_peak_rss_mb

BASELINE = "eventsourcing"
EVENTS, PEAK = "events/s", "peak RSS, MB"


def measure_sendledger(count: int, directory: Path) -> Metrics:
    run_in_new_process(seed_database.write_history, count, directory)
    return run_in_new_process(_fold_events, directory)


def _fold_events(directory: Path) -> Metrics:
    database, started_at = seed_database.open_event_store(directory).database, perf_counter()
    folded = sum(
        len(stream.events)
        for page in stream_reader.iter_stream_pages(database)
        for stream in page
        if stream.after.job.state == "done"
    )
    metrics = compute_rate(database.read(recorder.get_head_position), folded, perf_counter() - started_at, EVENTS)
    return metrics | {PEAK: get_peak_rss_mb()}


class BaselineMessage(Aggregate):
    """The same six events, with the library's own aggregates, mapper and recorder. It validates no transition."""

    @event("Recorded")
    def __init__(self, channel: str, conversation: str, text: str) -> None:
        self.channel, self.conversation, self.text, self.status = channel, conversation, text, "pending"

    @event("Rendered")
    def render(self, units: list[dict[str, str]]) -> None:
        self.units = units

    @event("Started")
    def start(self, number: int, deadline: float, worker: str) -> None:
        self.attempt, self.status = (number, deadline, worker), "sending"

    @event("Posted")
    def post(self, parts: list[dict[str, str]]) -> None:
        self.parts, self.status = parts, "committing"

    @event("Committed")
    def commit(self) -> None:
        self.status = "sent"

    @event("Acked")
    def ack(self) -> None:
        self.acked = True


def measure_eventsourcing(count: int, directory: Path) -> Metrics:
    application = Application(
        {"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": str(directory / "stock.db")}
    )
    messages = [
        BaselineMessage("bench", str(number), text) for number, text in enumerate(sample_text.create_texts(count))
    ]
    for message in messages:
        message.render([{"text": message.text}])
        message.start(1, 30.0, "worker")
        message.post([{"platform_id": message.conversation}])
        message.commit()
        message.ack()
    application.save(*messages)
    del messages
    started_at, states, position = perf_counter(), {}, 0
    # Through the notification log, which is faster than asking the repository for each aggregate.
    while page := application.recorder.select_notifications(position + 1, 3000):
        for notification in page:
            stored = application.mapper.to_domain_event(notification)
            states[stored.originator_id] = stored.mutate(states.get(stored.originator_id))
        position = page[-1].id
    folded = sum(message.version for message in states.values())
    return compute_rate(6 * count, folded, perf_counter() - started_at, EVENTS)


SCENARIO = Scenario(
    "folding",
    "six events a message",
    [
        Implementation(SUBJECT_NAME, measure_sendledger, 1_000_000),
        Implementation(BASELINE, measure_eventsourcing, 20_000, "eventsourcing"),
    ],
    [Ratio([BASELINE], at_least=3, metric=EVENTS), UpperBound(PEAK, limit=200)],
    runs=1,
)
