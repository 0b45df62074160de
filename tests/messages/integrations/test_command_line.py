import json
import subprocess
import sys

from sendledger import Messages
from sendledger.adapters.qa import QA


def test_default_database_needs_no_configuration_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    queued = Messages(channels={"qa": QA()}).enqueue_sync("qa:ann", "Hello")
    listed = subprocess.check_output([sys.executable, "-m", "sendledger", "list", "--json"])
    assert json.loads(listed)["id"] == queued.id
