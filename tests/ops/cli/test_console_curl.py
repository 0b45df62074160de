"""A producer that has only curl, against the real command."""

import json
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from sendledger.ops.web import auth
from tests.ops.cli.conftest import QA_CHANNEL
from tests.support.server_process import skip_or_fail

TOKEN = "alerts-token-0123456789"
TOKEN_TABLE = '[tokens.alerts]\ntoken = "${ALERTS_TOKEN}"\nchannels = ["qa"]\n'


@pytest.fixture(autouse=True)
def require_curl():
    if shutil.which("curl") is None:
        skip_or_fail("needs curl on the PATH: apt-get install curl")


@pytest.fixture(autouse=True)
def configure_tokens(cli, monkeypatch):
    for variable in (auth.TOKENS_VARIABLE, auth.READ_TOKENS_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("ALERTS_TOKEN", TOKEN)
    cli.configure(QA_CHANNEL + TOKEN_TABLE)


def start_console(cli, *arguments):
    process = cli.start("console", "--listen", "127.0.0.1:0", *arguments)
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return process, f"{line.split()[-1]}/api/v1"


def build_command(url, *arguments, token=TOKEN):
    return ["curl", "-q", "-sSN", "--noproxy", "*", "-H", f"Authorization: Bearer {token}", *arguments, url]


def run_curl(url, *arguments, token=TOKEN):
    """Return the status and the JSON body."""
    output = subprocess.check_output(build_command(url, "-w", "\n%{http_code}", *arguments, token=token), text=True)
    body, _, status = output.rpartition("\n")
    return int(status), json.loads(body)


@contextmanager
def open_stream(url, *arguments):
    command = build_command(url, "-H", "Accept: text/event-stream", *arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def iter_events(stream):
    return (json.loads(line.removeprefix("data:")) for line in stream.stdout if line.startswith("data:"))


def read_until_sent(stream, key):
    events = []
    for event in iter_events(stream):
        events.append(event)
        if (event["key"], event["outcome"], event["finished"]) == (key, "sent", True):
            return events
    pytest.fail(f"the stream ended before {key!r} was sent: {events}")


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_alert_is_sent_edited_and_deleted_across_a_restart(cli, stop_signal):
    send = ("-H", "Idempotency-Key: disk", "--json", '{"to": "qa:ops", "text": "Disk at 91%"}')
    edit = ("-X", "PATCH", "-H", "Idempotency-Key: disk-95", "--json", '{"text": "Disk at 95%"}')
    server, url = start_console(cli, "--work")
    with open_stream(f"{url}/events?after=0") as stream:
        alert_id = run_curl(f"{url}/messages", *send)[1]["id"]
        events = read_until_sent(stream, "disk")
        assert cli.list_texts() == ["Disk at 91%"]
        server.send_signal(stop_signal)
        events += iter_events(stream)
        assert (stream.wait() == 0, server.wait() == 0) == (stop_signal == signal.SIGTERM,) * 2

    _, url = start_console(cli, "--work")
    assert run_curl(f"{url}/messages", *send)[1]["id"] == alert_id
    # The edit finishes while no stream is open.
    assert run_curl(f"{url}/messages/disk?wait=30", *edit) == run_curl(f"{url}/messages/disk?wait=30", *edit)
    assert cli.list_texts() == ["Disk at 95%"]
    with open_stream(f"{url}/events", "-H", f"Last-Event-ID: {events[-1]['position']}") as stream:
        run_curl(f"{url}/messages/{alert_id}", "-X", "DELETE", "-H", "Idempotency-Key: disk-cleared")
        events += read_until_sent(stream, "disk-cleared")
    assert cli.list_texts() == []
    outcomes = [
        (event["key"], event["action"], event["cause"], event["outcome"])
        for event in events
        if event["type"] == "receipt_committed"
    ]
    assert outcomes == [
        ("disk", "send", None, "sent"),
        ("disk-95", "edit", alert_id, "sent"),
        ("disk-cleared", "delete", alert_id, "sent"),
    ]
    assert events == run_curl(f"{url}/events?limit={len(events)}")[1]["events"]
    assert not any(
        TOKEN.encode() in path.read_bytes() for path in cli.directory.glob("sendledger.db*") if path.is_file()
    )


@pytest.mark.parametrize("arguments", [(), ("--work",), ("--work", "bot:messages")])
def test_sighup_reloads_tokens_with_the_channels(cli, arguments):
    (cli.directory / "bot.py").write_text("import sendledger\nmessages = sendledger.Messages.from_config()\n")
    server, url = start_console(cli, *arguments)
    (secret_path := cli.directory / "secret").write_text(f"{(new_token := 'acme-token-0123456789')}\n")
    new_tables = f"""
        channels.acme = {{ type = "qa" }}
        channels.broken = {{ type = "qa", path = "${{NEVER_SET}}" }}
        tokens.acme = {{ token = "${{file:{secret_path}}}", channels = ["acme", "broken"] }}
        tokens.unset = {{ token = "${{NEVER_SET}}" }}
    """
    with open_stream(f"{url}/events") as stream:
        assert stream.stdout.readline() == ": heartbeat\n"
        cli.configure(new_tables + QA_CHANNEL)
        server.send_signal(signal.SIGHUP)
        assert stream.wait() == 0
    assert "tokens.unset: disabled" in next(line for line in server.stderr if "tokens." in line)
    next(line for line in server.stderr if "reloaded" in line)
    assert run_curl(f"{url}/events")[0] == 401
    statuses = [
        run_curl(f"{url}/messages", "-H", "Idempotency-Key: k", "--json", body, token=new_token)[0]
        for body in (json.dumps({"to": f"{name}:ann", "text": "Hi"}) for name in ("acme", "qa", "broken"))
    ]
    assert statuses == [202, 403, 503]
