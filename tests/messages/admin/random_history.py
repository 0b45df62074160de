"""Writes a seeded history of messages, and lists its outcomes without the code that reports use."""

from datetime import UTC, datetime
from random import Random
from typing import NamedTuple

from sendledger import Body, Failure
from sendledger.domain.batch import Unit
from sendledger.domain.inbound import events as inbound
from sendledger.domain.inbound.incoming import Incoming
from sendledger.domain.inbound.state import InboundEnvelope, Received
from sendledger.domain.outbound import events as e
from sendledger.domain.outbound.intent import Intent
from sendledger.domain.outbound.state import IntentRecorded
from sendledger.domain.receipt import ReceiptPart
from sendledger.domain.target import Target
from sendledger.store.changeset import Changeset

DAY = 86_400
START = int(datetime(2025, 12, 10, tzinfo=UTC).timestamp())
CHANNELS = ("qa", "sms")
CHATS = ("ann", "bob", "cy")


class Outcome(NamedTuple):
    at: float
    channel: str
    direction: str
    name: str
    failure_kind: str | None = None
    delay: float | None = None


class RandomHistory:
    """Each message is a generator of events, so that its stream can be appended in several commits."""

    def __init__(self, seed, day_count=60):
        self.outcomes, self._random, self._day_count, self._message_count = [], Random(seed), day_count, 0

    def write(self, store, message_count):
        """Between two commits, the rollup catches up with some of the unfinished streams."""
        streams = [self._start_message() for _ in range(message_count)]
        while streams:
            store.append([changeset for changeset, _ in streams])
            store.catch_up()
            streams = [
                (Changeset(changeset.after, events), steps)
                for changeset, steps in streams
                if (events := next(steps, None))
            ]

    def _start_message(self):
        random, self._message_count = self._random, self._message_count + 1
        at, channel, chat = START + random.uniform(0, self._day_count * DAY), *map(random.choice, (CHANNELS, CHATS))
        id, target = f"{self._message_count:024x}", Target("direct", chat)
        if random.random() < 0.25:
            envelope = InboundEnvelope(channel, "bot", chat, f"{channel}:{chat}", Incoming(id, "message", target))
            return Changeset.create_stream(id, Received(at, envelope)), self._handle(at, channel)
        send_at = at + random.uniform(1, DAY) if random.random() < 0.2 else None
        intent = Intent(channel, chat, target, Body("Hello"), 600.0, send_at=send_at)
        return Changeset.create_stream(id, IntentRecorded(at, intent)), self._send(at, send_at, channel)

    def _draw_delay(self):
        return 0.002 + min(self._random.lognormvariate(0, 4), 5 * DAY)

    def _handle(self, at, channel):
        def record(name):
            self.outcomes.append(Outcome(at, channel, "inbound", name))

        while (result := self._random.choice(["handled", "dropped", "dead_letter"])) == "dead_letter":
            record(result)
            yield [inbound.HandlerStarted(at, 1, "worker"), inbound.HandlerFailed(at, "bug"), inbound.DeadLettered(at)]
            yield [inbound.Retried(at := at + self._draw_delay(), "ops")]
        record(result)
        started = inbound.HandlerStarted(at, 1, "worker")
        yield [started, inbound.Handled(at)] if result == "handled" else [inbound.Dropped(at, "not_allowed")]

    def _send(self, at, send_at, channel):
        def record(name, **details):
            self.outcomes.append(Outcome(at, channel, "outbound", name, **details))

        random, due_at, parts = self._random, send_at or at, (ReceiptPart("p1"),)
        if send_at:
            yield [e.BecameDue(at := send_at)]
        if (ending := random.choice(["cancelled", "suppressed", "pending", *[None] * 9])) is not None:
            at += self._draw_delay()
            if ending != "pending":
                record(ending)
                yield [e.Cancelled(at, "ops") if ending == "cancelled" else e.Suppressed(at, "vetoed"), e.Acked(at)]
            return
        yield [e.BatchRendered(at, (Unit(text="Hello"),))]
        for number in range(1, 100):
            posted_at = at = at + self._draw_delay()
            yield [e.AttemptStarted(at, number, 0, at + 30, "worker", 0.0, "boot")]
            result = random.choice(["sent", "sent", "sent", "retried", "failed", "found", "held"])
            kind = random.choice(["permission", "not_found", "transient"])
            if result == "retried":
                yield [e.RetryScheduled(at, Failure("rate_limit", "429", not_posted=True), 1)]
            elif result == "failed":
                record("failed", failure_kind=kind)
                yield [e.Failed(at, Failure(kind, "rejected", not_posted=True)), e.Acked(at)]
                if random.random() < 0.5:
                    return
                yield [e.Retried(at := at + self._draw_delay(), "ops")]
            elif result == "sent":
                yield [e.PartRecorded(at, parts)]
                break
            else:
                yield [e.OutcomeUnknown(at, Failure(kind, "no response"))]
                if result == "held":
                    record("unknown", failure_kind=kind)
                    yield [e.Held(at), e.Acked(at)]
                yield [e.Found(at := at + self._draw_delay(), parts, "ops" if result == "held" else None)]
                break
        record("sent", delay=posted_at - due_at)
        yield [e.ReceiptCommitted(at := at + self._draw_delay()), e.Acked(at)]
        if random.random() < 0.1:
            at += self._draw_delay()
            record("undeliverable")
            yield [e.DeliveryReported(at, "undeliverable", "p1")] * 2
