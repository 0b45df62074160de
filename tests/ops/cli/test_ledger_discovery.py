"""Commands in the directory of a bot that is configured in code."""

import asyncio
import json
import os
from urllib.request import Request, urlopen

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QA


async def run_bot(*arguments):
    async with Messages(*arguments, channels={"qa": QA(), "idle": QA()}) as messages:
        await messages.send("qa:ann", "Hello", key="greeting")


@pytest.fixture(autouse=True)
def remove_config(cli):
    (cli.directory / "sendledger.toml").unlink()


@pytest.mark.parametrize(
    ("database", "options"),
    [
        ((), ()),
        (("sqlite:///my bot.db",), ("--database", "my bot.db")),
        (("sqlite:///bot.db",), ("--database", "sqlite:///bot.db")),
    ],
)
def test_commands_show_the_messages_and_channels_of_a_stopped_bot(cli, database, options):
    asyncio.run(run_bot(*database))
    (status,) = cli("status", "--json", *options).objects
    assert status["counts"]["sent"] == 1
    assert [health["channel"] for health in status["channels"]] == ["idle", "qa"]
    for command in ("list", "history greeting", "export"):
        result = cli(*command.split(), *options)
        assert result.status == 0 and "qa:ann" in result.out, result
    assert cli("pause", "idle", *options).status == 0


@pytest.mark.parametrize(("database", "options"), [((), ()), (("sqlite:///bot.db",), ("--database", "bot.db"))])
def test_console_shows_the_channels(cli, database, options):
    asyncio.run(run_bot(*database))
    console = cli.start("console", "--listen", "127.0.0.1:0", *options)
    url, token = (console.stdout.readline().split()[-1] for _ in range(2))
    with urlopen(Request(f"{url}/health", headers={"Authorization": f"Bearer {token}"})) as response:
        assert [health["channel"] for health in json.load(response)["channels"]] == ["idle", "qa"]


def test_missing_ledger_error_lists_sqlite_files_and_opens_none(cli):
    assert "SQLite" not in cli("status").err
    asyncio.run(run_bot("sqlite:///bot.db"))
    (cli.directory / "notes.db").write_text("not a database")
    os.mkfifo(cli.directory / "pipe.db")
    for command in ("status", "list", "history key", "export", "console"):
        result = cli(*command.split())
        result.assert_rejected("no sendledger.toml or sendledger.db", "--database")
        assert result.err.endswith("SQLite files here: bot.db\n")
    cli("status", "--database", "bto.db").assert_rejected("bto.db", "holds no ledger")
    assert {path.name for path in cli.directory.glob("*.db")} == {"bot.db", "notes.db", "pipe.db"}


def test_database_option_overrides_the_default_config_file(cli):
    asyncio.run(run_bot("sqlite:///bot.db"))
    cli.configure("not TOML")
    assert cli.list_field("key", "--database", "bot.db") == ["greeting"]


def test_conflicting_options_are_rejected(cli):
    cli("list", "--database", "bot.db", "--config", "other.toml").assert_rejected("--config", "--database")
    cli("list", "--database", "").assert_rejected("--database")
    cli("console", "--work", "--database", "bot.db").assert_rejected("--work", "--database")
    cli("broadcast", "key", "Hi", "--file", "rows", "--database", "bot.db").assert_rejected("--file", "--database")


@pytest.mark.parametrize("command", ["run", "check", "console --work"])
def test_command_that_needs_channels_suggests_the_application(cli, command):
    asyncio.run(run_bot())
    cli(*command.split()).assert_rejected("no sendledger.toml", "MODULE:NAME")
