"""A SIGHUP that arrives before a command has started."""

import signal

import pytest

PROGRAM = """
import runpy, signal, sys

def raise_on_import(event, arguments):
    if event == "import" and arguments[0] == "msgspec":
        signal.raise_signal(signal.SIGHUP)

signal.signal(signal.SIGHUP, signal.{disposition})
sys.addaudithook(raise_on_import)
runpy.run_module("sendledger", run_name="__main__")
"""
APPLICATION = """
import signal
from pathlib import Path
from sendledger import Messages

messages = Messages.from_config("sendledger.toml")
Path("sendledger.toml").write_text('[channels.other]\\ntype = "qa"')
signal.raise_signal(signal.SIGHUP)
"""
CONSOLE = ("console", "--listen", "127.0.0.1:0")


def start_with_sighup(cli, *arguments, disposition="SIG_DFL"):
    """The signal arrives at the import of the first dependency."""
    return cli.start(*arguments, program=("-c", PROGRAM.format(disposition=disposition)))


def assert_reloads_and_keeps_running(process, expected):
    assert any(expected in line for line in process.stderr), process.wait()
    assert process.poll() is None


@pytest.mark.parametrize("arguments", [("run",), CONSOLE])
def test_sighup_during_imports_reloads_a_service(cli, arguments):
    assert_reloads_and_keeps_running(start_with_sighup(cli, *arguments), "reloaded")


@pytest.mark.parametrize("arguments", [("run",), (*CONSOLE, "--work")])
def test_sighup_after_the_configuration_was_read_is_not_lost(cli, arguments):
    (cli.directory / "bot.py").write_text(APPLICATION)
    assert_reloads_and_keeps_running(cli.start(*arguments, "bot:messages"), "added 1, replaced 0, removed 1")


@pytest.mark.parametrize(("disposition", "expected_status"), [("SIG_DFL", -signal.SIGHUP), ("SIG_IGN", 0)])
def test_short_command_keeps_the_inherited_disposition(cli, disposition, expected_status):
    process = start_with_sighup(cli, "send", "qa:ann", "Hi", "--no-wait", disposition=disposition)
    assert process.wait() == expected_status
    assert (cli.directory / "sendledger.db").exists() == (expected_status == 0)


def test_sighup_stops_a_worker_without_a_configuration_file(cli):
    imports = "from sendledger import Messages\nfrom sendledger.adapters.qa import QA\n"
    (cli.directory / "bot.py").write_text(imports + "messages = Messages('sqlite:///bot.db', {'qa': QA()})")
    assert start_with_sighup(cli, "run", "bot:messages").wait() == -signal.SIGHUP
