import socket

import pytest

from sendledger.adapters.http import Http
from sendledger.adapters.support.redaction import Secrets
from sendledger.testkit.contract import AdapterContract
from tests.support.send_check import verify_send_check

from .http_helpers import SECRET


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(name, obj):
    """Test `check --send` with every harness. The contract suite cannot, because it may not import `ops`."""
    if name.startswith("Test") and isinstance(obj, type) and issubclass(obj, AdapterContract):
        obj.test_send_check = verify_send_check


@pytest.fixture
async def http():
    http = Http(Secrets([SECRET]))
    yield http
    await http.close()


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        server_socket.setblocking(False)
        yield server_socket
