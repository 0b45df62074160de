"""Prometheus metrics. They are read from the ledger, so one server reports for all workers."""

import asyncio
from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from ...messages.admin.filters import FILTER_CHOICES
from ...messages.admin.health import ChannelHealth, ChannelProblem
from ...messages.admin.reports import PERCENTS
from .service import ConsoleService

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Prometheus misses the first increase of a new series, so the series that alerts use start at zero.
INITIAL_EVENT_TYPES = ("intent_recorded", "receipt_committed", "failed", "held")

_CHANNEL_GAUGES = {
    "waiting": ("waiting_messages", "Messages that are due and have no outcome yet"),
    "oldest_wait_seconds": ("oldest_wait_seconds", "How long the oldest due message has waited"),
    "has_worker": ("channel_has_worker", "1 if a live worker has the channel"),
    "listening": ("channel_listening", "1 if a live worker polls or streams the channel's events"),
    "cooldown_seconds": ("channel_cooldown_seconds", "The remaining time of a cooldown that the platform requested"),
    "last_good_poll": ("channel_last_good_poll_timestamp_seconds", "The time of the last successful poll"),
}


class Metrics:
    def __init__(self, service: ConsoleService) -> None:
        self._service = service
        self._counted_position: int | None = None
        self._lock = asyncio.Lock()
        labels = ["channel", "direction", "type"]
        self._events = Counter("sendledger_events", "Message events since the first scrape", labels, registry=None)

    async def scrape(self) -> bytes:
        registry, state = CollectorRegistry(), self._service.state
        registry.register(self._events)
        create_gauge = partial(Gauge, namespace="sendledger", registry=registry)
        channels = await self._service.list_channel_health()
        await self._count_new_events(channels)
        _set_channel_gauges(create_gauge, channels)
        counts, status_gauge = await state.counts(), create_gauge("messages", "Messages in the ledger", ["status"])
        for status in FILTER_CHOICES["status"]:
            status_gauge.labels(status).set(counts.get(status, 0))
        delay_gauge = create_gauge("recent_delay_seconds", "From due to posted, over the newest events", ["quantile"])
        for percent, seconds in zip(PERCENTS, await state.get_recent_delays(PERCENTS), strict=True):
            if seconds is not None:
                delay_gauge.labels(percent / 100).set(seconds)
        return generate_latest(registry)

    async def _count_new_events(self, channels: list[ChannelHealth]) -> None:
        for health in channels:
            for event_type in INITIAL_EVENT_TYPES:
                self._events.labels(health.channel, "outbound", event_type)
        async with self._lock:
            head = await self._service.state.position()
            after = head if self._counted_position is None else self._counted_position
            for (channel, topic), count in (await self._service.state.count_events(after, head)).items():
                self._events.labels(channel, *topic.split(".", 1)).inc(count)
            self._counted_position = head


def _set_channel_gauges(create_gauge: partial[Gauge], channels: list[ChannelHealth]) -> None:
    for field, (name, description) in _CHANNEL_GAUGES.items():
        gauge = create_gauge(name, description, ["channel"])
        for health in channels:
            if (value := getattr(health, field)) is not None:
                gauge.labels(health.channel).set(value)
    gauge = create_gauge("channel_problem", "1 while the channel has this problem", ["channel", "problem"])
    for health in channels:
        for problem in get_args(ChannelProblem.__value__):
            gauge.labels(health.channel, problem).set(problem in health.problems)
