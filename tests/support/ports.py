"""Allocates ports for servers that bind later or restart."""

import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir

PORTS = range(12_000, 30_000)
"""Below the ephemeral range, so that no outgoing connection takes an allocated port before it is bound."""


def allocate_port():
    """Return a free port. All test processes share one counter, so no two get the same port."""
    with Path(gettempdir(), f"sendledger-test-ports-{os.getuid()}").open("a+") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        counter.seek(0)
        allocated_count = int(counter.read() or 0)
        for index in range(allocated_count + 1, allocated_count + len(PORTS)):
            with suppress(OSError), socket.create_server(("127.0.0.1", port := PORTS[index % len(PORTS)])):
                counter.truncate(0)
                counter.write(str(index))
                return port
    raise OSError(f"no free port in {PORTS}")
