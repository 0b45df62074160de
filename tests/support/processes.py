"""Worker processes, started by a fork server that has preloaded the imports."""

import asyncio
import multiprocessing
import os
import signal
from collections import Counter
from itertools import count
from pathlib import Path

from sendledger.adapters.qa import QAPlatform
from sendledger.store.event_store import EventStore

from .wait import TIMEOUT_SECONDS, wait_until

KILLED = -signal.SIGKILL

_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "sendledger.messages",
        "sendledger.adapters.qa",
        "sendledger.adapters.telegram",
        "sendledger.store.backends.postgres",
        "sqlalchemy.dialects.sqlite",
    ]
)


class Worker:
    """Runs a module-level async function in a process, which is killed if it outlives the `with` block."""

    def __init__(self, main, *args, **kwargs):
        self._process = _FORK_CONTEXT.Process(target=_run_main, args=(main, args, kwargs), daemon=True)

    def __enter__(self):
        self._process.start()
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()
        self._process.close()

    def signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    async def wait_until_stopped(self):
        """Wait until SIGSTOP has suspended every thread of the process."""
        threads = Path(f"/proc/{self._process.pid}/task")
        await wait_until(lambda: all("State:\tT" in path.read_text() for path in threads.glob("*/status")))

    async def wait_for_exit(self, timeout=TIMEOUT_SECONDS):
        await wait_until(lambda: self._process.exitcode is not None, timeout)
        return self._process.exitcode


def _run_main(main, args, kwargs):
    asyncio.run(main(*args, **kwargs))


async def run_worker(main, *args, **kwargs):
    """Run `main` in a worker process, and return the exit code."""
    with Worker(main, *args, **kwargs) as worker:
        return await worker.wait_for_exit()


async def signal_worker_when(worker, signal_number, *, when):
    """Start `worker` and signal it once `when` is truthy. Return the exit code and the result of `when`."""
    with worker:
        result = await wait_until(when)
        worker.signal(signal_number)
        return await worker.wait_for_exit(), result


def kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)


class CrashInjector:
    """Calls a subclass's `step(label)` before and after each watched action."""

    def watch_commits(self):
        append = EventStore.append

        def append_with_steps(event_store, changesets):
            topics = " ".join(event.TOPIC for changeset in changesets for event in changeset.events)
            self.step(f"before {topics}")
            result = append(event_store, changesets)
            self.step(f"after {topics}")
            return result

        EventStore.append = append_with_steps
        return self

    def watch_calls(self, *methods):
        """Watch the QA platform's calls of `methods`, or all its calls by default."""
        serve = QAPlatform.serve

        async def serve_with_steps(platform, method, *arguments):
            step = self.step if not methods or method in methods else lambda label: None
            step(f"before {method}")
            result = await serve(platform, method, *arguments)
            step(f"after {method}")
            return result

        QAPlatform.serve = serve_with_steps
        return self


class CrashAt(CrashInjector):
    """Kills the current process at step number `step`.

    To enumerate steps whose sequence can vary between runs, as that of commits does, use `CrashAtNewStep`.
    """

    def __init__(self, step):
        self._crash_step, self._counter = step, count(1)

    def step(self, label=None):
        if next(self._counter) == self._crash_step:
            kill_current_process()


class CrashAtNewStep(CrashInjector):
    """Kills the current process at the first step at which no earlier run crashed, and appends that step to `path`.

    A step is identified by its label and by how often the run has passed that label. So when a run exits normally,
    each of its steps has been a crash point, even if concurrent tasks vary the order and number of steps between runs.
    """

    def __init__(self, path):
        path.touch()
        self._path, self._visited_steps, self._label_counts = path, set(path.read_text().splitlines()), Counter()

    def step(self, label):
        self._label_counts[label] += 1
        if (step := f"{label} #{self._label_counts[label]}") not in self._visited_steps:
            with self._path.open("a") as file:
                file.write(f"{step}\n")
            kill_current_process()
