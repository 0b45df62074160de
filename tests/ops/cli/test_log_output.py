import json
from importlib.metadata import version

BOT_SOURCE = """
import logging, warnings
from opentelemetry.sdk.trace import TracerProvider
from sendledger import Messages
from sendledger.adapters.qa import QA

logging.basicConfig()
channel = QA()
channel.secrets.add("Zt4mW9bN3cRy")
messages = Messages("sqlite:///bot.db", {"qa": channel})
warnings.warn("deprecated")

@messages.after_commit
async def fail(*arguments):
    with TracerProvider().get_tracer("bot").start_as_current_span("hook") as span:
        logging.getLogger("bot").error("%032x Zt4mW9bN3cRy", span.get_span_context().trace_id)
    raise ValueError("token Zt4mW9bN3cRy\\x7f\\nsecond line")

messages.enqueue_sync("qa:ann", "hello")
"""


def run_with_json_log(cli, *arguments):
    process = cli.start("run", *arguments, "--until-idle", "--log-format", "json")
    stderr = process.communicate()[1]
    return process.returncode, [json.loads(line) for line in stderr.splitlines()]


def test_json_log_has_one_redacted_line_per_record(cli):
    (cli.directory / "bot.py").write_text(BOT_SOURCE)
    status, records = run_with_json_log(cli, "bot:messages")
    assert status == 0 and "Zt4mW9bN3cRy" not in repr(records)
    by_logger = {record["logger"]: record for record in records}
    assert "deprecated" in by_logger["py.warnings"]["message"]
    assert by_logger["bot"]["message"] == f"{by_logger['bot']['trace_id']} [redacted]"
    assert len(by_logger["bot"]["span_id"]) == 16
    assert records[-1].keys() == {"time", "level", "logger", "message"}
    [failure] = [record for record in records if "exception" in record]
    assert failure["message"] == f"{failure['message_id']}: the after_commit hook failed"
    assert failure["exception"].endswith("ValueError: token [redacted]\x7f\nsecond line")


def test_fatal_error_is_a_json_record(cli):
    cli.configure("lease = 0")
    status, [record] = run_with_json_log(cli)
    assert (status, record["level"]) == (2, "CRITICAL") and "lease" in record["message"]


def test_unknown_log_format_is_rejected(cli):
    result = cli("run", "--log-format", "xml")
    assert result.status == 2 and "--log-format" in result.err and "xml" in result.err


def test_version_is_printed(cli):
    assert cli("--version") == (0, f"sendledger {version('sendledger')}\n", "")


def test_shell_completes_command_names(cli, monkeypatch):
    monkeypatch.setenv("_SENDLEDGER_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "sendledger res")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert cli().out.split() == ["resolve", "resume"]
