"""Runs a third-party server as a subprocess on loopback."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

STARTUP_TIMEOUT_SECONDS = 120


def skip_or_fail(reason):
    """Skip a test whose program is not installed, or fail it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def run_server_process(command, directory, port, **popen_options):
    """Run `command` in `directory`, and enter the block once it listens on `port`."""
    log_path = directory / "server.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, **popen_options) as server,
    ):
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not _is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline, f"{command}:\n{log_path.read_text()}"
                time.sleep(0.02)
            yield
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
