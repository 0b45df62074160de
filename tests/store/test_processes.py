"""Several processes and threads on one database."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QA
from sendledger.replay.cluster.shard_assignment import get_lease_names
from sendledger.store.leases import WorkerRegistry
from tests.store.helpers import open_store, run_sql, start_python
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

PRELUDE = """
import os, sys, threading
from sendledger import Messages
from sendledger.adapters.qa import QA
messages = Messages(sys.argv[1], {"qa": QA()})
"""

WRITER = """
print(flush=True)
input()
for number in range(25):
    messages.enqueue_sync("qa:ann", "own", key=f"{sys.argv[2]}-{number}")
    messages.enqueue_sync("qa:ann", "shared", key=f"shared-{number}")
"""

FORKER = """
def write(count):
    for _ in range(count):
        messages.enqueue_sync("qa:ann", "hi")
write(1)
busy = threading.Thread(target=write, args=(60,))
busy.start()
children = []
for _ in range(3):
    if not (child := os.fork()):
        write(20)
        os._exit(0)
    children.append(child)
busy.join()
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""

OWNER = """
import asyncio
async def main():
    async with messages:
        if not os.fork():  # A pool's process, which lives until the test closes its input.
            os.read(0, 1)
            os._exit(0)
        print(flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""


def assert_message_count(url, count):
    assert run_sql(url, "SELECT count(DISTINCT stream), max(position) FROM sendledger_events") == [(count, count)]
    assert run_sql(url, "SELECT count(*) FROM sendledger_jobs") == [(count,)]


def test_concurrent_processes_create_one_ledger_without_loss_or_duplicates(database_url):
    writers = [start_python(PRELUDE + WRITER, database_url, name) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert_message_count(database_url, 3 * 25 + 25)


def test_threads_share_one_messages_object_from_its_first_use(database_url):
    messages = Messages(database_url, {"qa": QA()})
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda number: messages.enqueue_sync("qa:ann", "hi", key=str(number // 2)).id, range(120)))
    assert len(ids) == 60
    assert_message_count(database_url, 60)


def test_forking_while_a_thread_writes_loses_nothing(database_url):
    process = start_python(PRELUDE + FORKER, database_url)
    process.communicate()
    assert process.returncode == 0
    assert_message_count(database_url, 1 + 60 + 3 * 20)


async def test_killed_owner_is_detected_although_its_forked_child_lives(database_url):
    database = open_store(database_url).database
    successor = WorkerRegistry("successor", database.backend.create_liveness_detector())
    names = get_lease_names("send:qa", database.backend.shards)

    def claim_lease():
        return database.write(lambda session: successor.claim(session, names, now=0))

    with start_python(PRELUDE + OWNER, database_url) as owner:
        try:
            owner.stdout.readline()
            assert not claim_lease()
        finally:
            owner.kill()
        await wait_until(claim_lease)


def test_eventsourcing_environment_variables_are_ignored(database_url, monkeypatch):
    for name in ("PERSISTENCE_MODULE", "SENDLEDGER_PERSISTENCE_MODULE", "CIPHER_TOPIC", "AGGREGATE_CACHE_MAXSIZE"):
        monkeypatch.setenv(name, "the.hosts.own")
    Messages(database_url, {"qa": QA()}).enqueue_sync("qa:ann", "hi")
    assert_message_count(database_url, 1)


def test_a_program_that_only_enqueues_leaves_no_connection_unclosed(database_url):
    command = [sys.executable, "-W", "error", "-c", PRELUDE + "messages.enqueue_sync('qa:ann', 'hi')", database_url]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
