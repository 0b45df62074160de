"""Durable queues on SQLite.

Each is filled and then drained by one thread. SQLite has one writer, so more threads add only contention,
and no consumer sleeps between polls.
"""

from pathlib import Path
from time import perf_counter

from .. import sample_text
from ..scenario import Implementation, Metrics
from ..workload import compute_rate, require_fsync


def measure_persist_queue(count: int, directory: Path) -> Metrics:
    from persistqueue import SQLiteAckQueue

    queue = SQLiteAckQueue(str(directory))
    require_fsync(queue._putter)
    texts, received, last = sample_text.create_texts(count), [], 0
    started_at = perf_counter()
    for text in texts:
        queue.put(text)
    while not queue.empty():
        # A plain `get` scans past every acked row, and slows as they accumulate.
        item = queue.get(block=False, raw=True, id=last, next_in_order=True) if last else queue.get(raw=True)
        received.append(item["data"])
        last = queue.ack(id=item["pqid"])
    return compute_rate(count, len(received), perf_counter() - started_at)


def measure_huey(count: int, directory: Path) -> Metrics:
    """huey deletes a task before running it, so it commits twice a message and loses one that a crash interrupts."""
    from huey import SqliteHuey

    huey = SqliteHuey(filename=str(directory / "huey.db"), fsync=True, results=False)
    require_fsync(huey.storage.conn)
    texts, received = sample_text.create_texts(count), []

    @huey.task()
    def deliver(text: str) -> None:
        received.append(text)

    started_at = perf_counter()
    for text in texts:
        deliver(text)
    while task := huey.dequeue():
        huey.execute(task)
    return compute_rate(count, len(received), perf_counter() - started_at)


PERSIST_QUEUE = Implementation("persist-queue", measure_persist_queue, 4000, "persist-queue")
HUEY = Implementation("huey", measure_huey, 4000, "huey")
