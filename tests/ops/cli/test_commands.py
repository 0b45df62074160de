import json
import re
import signal
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from sendledger.domain.options import ChannelOptions
from sendledger.messages.config import Config
from sendledger.ops.cli import query_commands
from sendledger.ops.cli.app import COMMANDS
from sendledger.ops.cli.bootstrap import get_actor_name
from tests.support.telegram_server import TOKEN

DOCS = Path(__file__).parents[3] / "docs"


def test_list_paginates_up_to_the_limit(cli, monkeypatch):
    monkeypatch.setattr(query_commands, "PAGE_SIZE", 2)
    cli.send_file("to,text,key\n" + "".join(f"qa:ann,x,{n}\n" for n in range(5)), "--no-wait")
    cli("cancel", "3")
    assert cli.list_field("key") == list("01234")
    assert cli.list_field("key", "--limit", "3") == list("012")
    (row,) = cli("list", "--status", "cancelled", "--json").objects
    assert (row["key"], row["direction"], row["to"], row["status"]) == ("3", "outbound", "qa:ann", "cancelled")
    assert len(cli("list").out.splitlines()) == 6
    cli("list", "--status", "faild").assert_rejected("did you mean 'failed'")


def test_follow_prints_past_events_in_pages_and_new_ones_at_once(cli):
    cli.send_file("to,text\n" + "".join(f"qa:ann,{index}\n" for index in range(1200)), "--no-wait")
    process = cli.start("follow", "--after", "0", "--json")
    assert [json.loads(process.stdout.readline())["position"] for _ in range(1200)] == list(range(1, 1201))
    cli("send", "--no-wait", "qa:ann", "new")
    assert json.loads(process.stdout.readline())["data"]["intent"]["body"]["text"] == "new"


def test_history_accepts_an_id_or_key_and_prints_utc(cli):
    id = cli("send", "qa:ann", "Hi", "--key", "k", "--json").objects[0]["id"]
    events = cli("history", id, "--json").objects
    assert events == cli("history", "k", "--json").objects
    assert [event["version"] for event in events] == list(range(1, len(events) + 1))
    assert events[0]["type"] == "intent_recorded"
    assert datetime.fromisoformat(events[0]["at"]).utcoffset() == timedelta(0)
    assert "unit 0 has platform id 1" in cli("history", "k").out
    cli("history", "nothing").assert_rejected("'nothing'")


def test_markup_and_control_characters_are_escaped(cli):
    cli("send", "qa:ann", "[/b]:smile:\x1b[2J\x9b", "--key", "[red]\x9b\u202e", "--no-wait")
    (id,) = cli.list_field("id")
    printed = cli("list").out + cli("history", id).out + cli("history", id, "--json").out
    assert r"[/b]:smile:\x1b[2J\x9b" in printed and r"[red]\x9b\u202e" in printed
    assert not re.search("[\x1b\x9b\u202e]", printed)


def test_config_option_is_accepted_before_or_after_the_command(cli):
    cli("send", "qa:ann", "Hi", "--no-wait")
    (other_directory := cli.directory / "other").mkdir()
    for file in list(cli.directory.glob("sendledger.*")):
        file.rename(other_directory / file.name)
    cli("list").assert_rejected("no sendledger.toml", "--config")
    assert "qa:ann" in cli("--config", "other/sendledger.toml", "list").out
    assert "qa:ann" in cli("list", "--config", "other/sendledger.toml").out


def test_invalid_setting_and_corrupt_database_print_one_line(cli):
    (cli.directory / "sendledger.db").write_text("not a database" * 100)
    result = cli("status")
    assert (result.status, result.err.count("\n")) == (1, 1) and "sendledger.db" in result.err
    cli.configure('[channels.qa]\ntype = "qa"\ntimeuot = 3\n')
    cli("status").assert_rejected("did you mean 'timeout'")


def test_channels_needs_no_configuration(cli):
    (cli.directory / "sendledger.toml").unlink()
    adapters = cli("channels", "--json").objects
    assert {"type": "irc", "guarantee": "at_most_once"} in adapters
    assert re.search(r"qa +exactly_once", cli("channels").out)


def test_check_reports_the_account_and_redacts_the_token(cli, telegram):
    passed = cli("check")
    assert passed.status == 0 and "@test_bot" in passed.out
    telegram.fail(401, f"Unauthorized: {TOKEN}", method="getMe")
    failed = cli("check", "--json")
    assert failed.status == 1 and [record["ok"] for record in failed.objects] == [True, False]
    assert TOKEN not in failed.out + failed.err


def test_check_probes_the_latest_message(cli, telegram):
    assert "untested" in cli("check").out
    assert not list(cli.directory.glob("*.db"))
    cli("send", "tg:1", "Hi")
    assert "recognises" in cli("check", "--json").objects[1]["detail"]
    telegram.fail(400, "Bad Request: something new", method="editMessageLiveLocation")
    failed = cli("check", "--json")
    assert failed.status == 1 and "unrecognised response" in failed.objects[1]["detail"]


def test_retry_needs_no_secret_and_records_the_actor(cli, telegram, monkeypatch):
    telegram.fail(403, "Forbidden: bot was blocked by the user")
    assert cli("send", "tg:1", "Hi", "--key", "k").status == 1
    with monkeypatch.context() as without_secret:
        without_secret.delenv("BOT_TOKEN")
        assert cli("retry", "k").status == 0
        last = cli("history", "k", "--json").objects[-1]
    assert (last["type"], last["data"]["by"]) == ("retried", get_actor_name())
    cli("run", "--until-idle")
    assert telegram.texts(1) == ["Hi"]
    cli("retry", "k").assert_rejected("only a failed message")


@pytest.mark.parametrize(("flag", "posted"), [("--sent", True), ("--resend", False)])
def test_unknown_outcome_waits_for_resolve(cli, telegram, flag, posted):
    telegram.fail(drop=True, posted=posted)
    telegram.fail(404, method="editMessageLiveLocation")
    result = cli("send", "tg:1", "Hi", "--key", "k")
    assert result.status == 1 and result.out.startswith("unknown ") and "sendledger resolve" in result.err
    cli("resolve", "k").assert_rejected("either")
    cli("resolve", "k", flag, "--attempt", "2").assert_rejected("not the latest attempt")
    assert cli("resolve", "k", flag, "--attempt", "1").status == 0
    cli("run", "--until-idle")
    assert len(telegram.texts(1)) == 1
    assert cli.list_field("status") == ["sent"]


def test_resolve_takes_filters(cli, telegram):
    for chat in (1, 2):
        telegram.fail(drop=True, posted=True)
        telegram.fail(404, method="editMessageLiveLocation")
        cli("send", f"tg:{chat}", "Hi")
    cli("resolve", "--sent").assert_rejected("--status unknown_after_send")
    cli("resolve", "--channel", "tg", "--sent", "--attempt", "1").assert_rejected("require one id")
    cli("resolve", "--status", "failed", "--sent").assert_rejected("must be unknown_after_send")
    assert "2 messages would be resolved as sent" in cli("resolve", "--channel", "tg", "--sent", "--dry-run").out
    assert cli("resolve", "--to", "tg:2", "--sent").out == "1 message resolved as sent\n"
    assert cli.list_field("status") == ["unknown_after_send", "sent"]


def test_resume_distinguishes_an_active_channel_from_an_unknown_one(cli):
    cli("send", "qa:ann", "creates the ledger")
    assert cli("resume", "qa").out == "qa is not paused\n"
    cli("resume", "qaa").assert_rejected("did you mean 'qa'")


def test_rebuild_preserves_the_listing(cli):
    cli("send", "qa:ann", "Hi")
    before = cli("list").out
    assert "1 stream" in cli("rebuild").out
    assert cli("list").out == before


def test_run_loads_an_application_and_stops_on_a_signal(cli):
    source = "from sendledger import Messages\nmessages = Messages.from_config()\n"
    (cli.directory / "bot.py").write_text(source + "messages.before_send(lambda message: 'Hooked')\n")
    cli("send", "qa:ann", "Hi", "--no-wait")
    process = cli.start("run", "bot:messages")
    assert "starting" in process.stderr.readline()
    while not cli.list_texts():
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.02)
    process.send_signal(signal.SIGTERM)
    out, err = process.communicate()
    assert (process.returncode, out, cli.list_texts()) == (0, "", ["Hooked"]) and "1 sent" in err


@pytest.mark.parametrize(
    ("target", "cause"), [("bot", "MODULE:NAME"), ("gone:m", "gone.py"), ("os:sep", "no Messages")]
)
def test_run_rejects_an_invalid_target(cli, monkeypatch, target, cause):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    cli("run", target).assert_rejected(cause)


def test_run_without_channels_requires_a_valid_configuration_file(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("empty_bot.py").write_text("from sendledger import Messages\nmessages = Messages('sqlite:///empty.db')")
    Path("mistyped.toml").write_text('[channel.qa]\ntype = "qa"')
    cli("run", "empty_bot:messages").assert_rejected("empty_bot:messages has no channels")
    cli("run", "--config", "mistyped.toml").assert_rejected("'channels'")
    cli("run", "--config", "missing.toml").assert_rejected("missing.toml: cannot be read")


def test_closed_pipe_prints_no_error(cli):
    cli("send", "qa:ann", "Hi", "--no-wait")
    process = cli.start("list")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_docs_list_every_command_and_setting():
    commands, settings = ((DOCS / page).read_text() for page in ("command-line.md", "configuration.md"))
    assert [name for name in COMMANDS if f"`{name}" not in commands] == []
    names = Config.__struct_fields__ + ChannelOptions.__struct_fields__
    assert [name for name in names if f"`{name}`" not in settings] == []


def test_status_and_run_warn_about_an_unconfigured_backlog(cli, caplog):
    cli("send", "qa:ann", "Hi", "--no-wait")
    assert cli("status").err == ""
    cli.configure('[channels.chat]\ntype = "qa"\n')
    assert "waiting for qa, not configured here" in cli("status").err
    assert cli("run", "--until-idle").status == 0
    assert "waiting for qa, not configured here" in caplog.text


def test_list_takes_text_and_outcome_filters(cli):
    cli("send", "qa:ann", "Your refund is ready")
    cli("send", "qa:bob", "Is your refund ready?")
    output = cli("list", "--text", '"refund is"', "--outcome", "sent", "--outcome-since", "1h").out
    assert "qa:ann" in output and "qa:bob" not in output


def test_help_does_not_import_the_engine():
    command = [sys.executable, "-X", "importtime", "-m", "sendledger", "list", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--platform-id" in result.stdout and "sendledger.ops.cli.options" in result.stderr
    assert re.findall(r"sendledger\.(?:messages|store|replay)|sqlalchemy|aiohttp", result.stderr) == []
