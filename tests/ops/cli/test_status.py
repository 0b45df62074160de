import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.wait import TIMEOUT_SECONDS

BOT_SOURCE = """
from sendledger import Messages
from sendledger.adapters.qa import QA
messages = Messages(channels={"qa": QA(), "alerts": QA()})
@messages.on_message
async def ignore(inbound):
    pass
"""


def wait_for_channels(cli, condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if (reports := cli("status", "--json").objects) and condition(channels := reports[0]["channels"]):
            return channels
        time.sleep(0.05)
    raise TimeoutError(f"the last status was {reports}")


def test_killed_worker_is_reported_until_it_is_replaced(cli):
    (cli.directory / "bot.py").write_text(BOT_SOURCE)
    worker = cli.start("run", "bot:messages")
    wait_for_channels(cli, lambda channels: sum(channel["has_worker"] for channel in channels) == 2)
    wait_for_channels(cli, lambda _: "LISTENING" in cli("status").out)
    assert cli("status").out.count(" ready\n") == 2
    worker.kill()
    worker.wait()
    for channel in cli("status", "--json").objects[0]["channels"]:
        assert "dead_worker" in channel["problems"] and not channel["has_worker"]
    assert "has exited" in cli("status", "--json").objects[0]["channels"][1]["poll_problem"]
    assert cli("status").out.count("dead worker") == 2
    assert cli.start("run", "bot:messages", "--until-idle").wait() == 0
    assert not any("dead_worker" in channel["problems"] for channel in cli("status", "--json").objects[0]["channels"])


def test_channel_without_a_worker_is_not_ready(cli):
    cli("send", "qa:ann", "Hi", "--no-wait")
    assert cli("status").out.endswith("qa       no worker is running; 1 message waiting\n")


def test_pause_names_the_operator_and_lasts_until_resume(cli):
    cli("send", "qa:ann", "One")
    cli("pause", "qaa").assert_rejected("did you mean 'qa'")
    assert cli("pause", "qa").out.startswith("qa is paused")
    assert cli("pause", "qa").out.startswith("qa is already paused")
    result = cli("send", "qa:ann", "Two")
    assert result.out.startswith("queued ") and "(command line), until `sendledger resume qa`" in result.err
    assert cli("status", "--json").objects[0]["channels"][0]["paused"] == "operator"
    assert (cli("run", "--until-idle").status, cli.list_texts()) == (0, ["One"])
    assert cli("resume", "qa").out == "qa is resumed\n"
    assert (cli("run", "--until-idle").status, cli.list_texts()) == (0, ["One", "Two"])


def test_many_channels_are_summarized(cli):
    cli("send", "qa:ann", "creates the ledger")
    cli.configure("".join(f'[channels.tenant{index}]\ntype = "qa"\n' for index in range(100)))
    cli("pause", "tenant77")
    output = cli("status").out
    assert output.count("\ntenant") == 1 and "\ntenant77  paused since" in output
    assert "101 channels: 100 without a worker, 1 paused" in output
    assert cli("status", "--all").out.count("\ntenant") == 100


@pytest.mark.parametrize(
    ("address", "options"), [("127.0.0.1:0", ()), ("127.0.0.1:1", ("--health-listen", "127.0.0.1:0"))]
)
def test_worker_serves_probes(cli, address, options):
    cli.configure(f'health_listen = "{address}"\n[channels.qa]\ntype = "qa"\n')
    worker = cli.start("run", *options)
    url = next(line for line in worker.stderr if "/livez" in line).split()[-1]
    connection = HTTPConnection(url.removeprefix("http://"))
    with closing(connection):
        connection.request("GET", "/livez")
        assert connection.getresponse().read() == b"alive"
