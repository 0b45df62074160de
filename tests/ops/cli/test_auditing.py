import asyncio
import csv
import io

from sendledger import Messages
from tests.store.helpers import run_sql
from tests.support.engines import create_qa, create_rejection

MALICIOUS_TEXTS = ["=cmd|' /c calc'!A1", " +1", "@SUM(A1)", '-2,"x"\n=3', "\x1b[2Jwiped\u202e"]


def test_export_escapes_formulas_and_control_characters(cli):
    for number, text in enumerate(MALICIOUS_TEXTS):
        cli("send", "--no-wait", "--key", f"={number}", "qa:ann", "--", text)
    assert [record["text"] for record in cli("export").objects] == MALICIOUS_TEXTS
    assert cli("export", "--key", "=0").objects[0]["events"][0]["type"] == "intent_recorded"
    rows = list(csv.DictReader(io.StringIO(cli("export", "--csv").out)))
    assert [row["text"] for row in rows] == [*(f"'{text}" for text in MALICIOUS_TEXTS[:4]), "\\x1b[2Jwiped\\u202e"]
    assert rows[0]["key"] == "'=0"
    assert "\x1b" not in cli("history", "=4").out + cli("follow", "--after", "0", "--limit", "5").out


def test_list_filters_and_paginates_and_history_shows_a_past_version(cli):
    for key, to in (("a", "qa:ann"), ("b", "qa:bob"), ("c", "qa:ann")):
        cli("send", to, "hi", "--key", key)
    assert cli.list_field("key", "--to", "qa:ann", "--since", "1h", "--newest") == ["c", "a"]
    assert cli.list_field("key", "--after", str(cli.list_field("position")[0]), "--limit", "1") == ["b"]
    assert cli.list_field("key", "--until", "2020-01-01") == []
    assert "was pending" in cli("history", "a", "--version", "1").out
    assert [record["position"] for record in cli("follow", "--after", "2", "--limit", "2", "--json").objects] == [3, 4]
    cli("list", "--since", "yesterday").assert_rejected("not a time")


def test_bulk_cancel_requires_a_filter_and_supports_dry_run(cli):
    for to in ("qa:ann", "qa:bob"):
        cli("send", to, "hi", "--no-wait")
    cli("cancel").assert_rejected("filters")
    assert "1 message would be cancelled" in cli("cancel", "--to", "qa:ann", "--dry-run").out
    assert cli.list_field("status") == ["pending", "pending"]
    cli("cancel", "--to", "qa:ann")
    assert cli.list_field("status") == ["cancelled", "pending"]


def test_erase_and_prune_require_confirmation_and_verify_detects_corruption(cli):
    for to in ("qa:ann", "qa:bob"):
        cli("send", to, "hi")
    cli("erase", "qa:ann").assert_rejected("1 message", "--yes")
    assert cli("erase", "qa:ann", "--yes").out == "1 message erased\n"
    assert cli("prune", "--before", "0s", "--yes").out == "1 message pruned\n"
    assert [record["status"] for record in cli("export").objects] == ["erased", "pruned"]
    assert "(command line)" in cli("history", cli.list_field("id")[0]).out
    assert cli("verify").status == 0
    run_sql(f"sqlite:///{cli.directory}/sendledger.db", "UPDATE sendledger_history SET key = 'x'")
    assert (result := cli("verify")).status == 1 and "rebuild" in result.err


def test_broadcast_file_is_validated_first_and_sent_once(cli):
    (file := cli.directory / "list.csv").write_text("to,text\nqa:ann\nqa:bob,Just for Bob\nnope:1\n")
    cli("broadcast", "k", "News", "--file", "list.csv").assert_invalid_rows("line 4")
    cli("broadcast", "k").assert_rejected("no ledger")
    file.write_text("to,text\nqa:ann\nqa:bob,Just for Bob\n")
    for _ in range(2):
        assert cli("broadcast", "k", "News", "--file", "list.csv")[:2] == (0, "k: 2 sent\n")
    assert sorted(cli.list_texts()) == ["Just for Bob", "News"]
    cli("broadcast", "other").assert_rejected("no broadcast")
    file.write_text("to\nqa:cy\n")
    cli("broadcast", "other", "News", "--file", "list.csv", "--no-wait")
    assert cli("broadcast", "other", "--cancel", "--json").objects[0]["counts"] == {"cancelled": 1}


def test_prune_reports_retained_failed_messages(cli):
    async def send_failing_message():
        async with Messages(channels={"qa": (channel := create_qa())}) as messages:
            channel.platform.fail(create_rejection("permission"))
            await messages.send("qa:ann", "text")

    asyncio.run(send_failing_message())
    for option in ("--dry-run", "--yes"):
        report = cli("prune", "--before", "0m", option).out
        assert "1 old message with status failed" in report
        assert "--include failed" in report
    assert cli("prune", "--before", "0m", "--yes", "--include", "failed").out == "1 message pruned\n"


def test_sender_is_exported_and_erased(cli):
    for to in ("qa:ann", "qa:bob"):
        cli("send", to, "hi")
    assert [record["to"] for record in cli("export", "--sender", "qa:ann").objects] == ["qa:ann"]
    cli("erase").assert_rejected("ADDRESS", "--sender")
    cli("erase", "qa:ann", "--sender", "qa:ann").assert_rejected("ADDRESS", "--sender")
    cli("erase", "--sender", "qa:ann").assert_rejected("1 message", "--yes")
    assert cli("erase", "--sender", "qa:ann", "--dry-run").out == "1 message would be erased\n"
    assert cli("erase", "--sender", "qa:ann", "--yes").out == "1 message erased\n"
    assert "no message belongs to the sender 'qa:ann'" in cli("erase", "--sender", "qa:ann", "--yes").err
    assert cli.list_field("status") == ["erased", "sent"]


def test_checkpoint_file_is_verified(cli, tmp_path):
    checkpoints = []
    for chat in ("ann", "bob"):
        cli("send", f"qa:{chat}", "Hello")
        checkpoints.append(cli("checkpoint").out.strip())
    cli("erase", "qa:ann", "--yes")
    (path := tmp_path / "checkpoints.txt").write_text("\r\n\r\n".join(checkpoints), "utf-8-sig")
    result = cli("verify", "--checkpoint", str(path))
    assert result.status == 0 and "1 message erased or pruned after the latest checkpoint" in result.err
    path.write_text(f"{checkpoints[0].partition(':')[0]}:{'0' * 64}")
    assert (result := cli("verify", "--checkpoint", str(path))).status == 1 and "was rewritten" in result.out
    path.write_text("")
    cli("verify", "--checkpoint", str(path)).assert_rejected("contains no checkpoint")
