import asyncio
import signal

import pytest

from sendledger import Messages
from sendledger.adapters.qa import QA
from tests.ops.cli import blocking_command
from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_for_event, wait_until


def test_key_sends_once_and_rejects_other_content(cli):
    first, again = (cli("send", "qa:ann", "**Hi**", "--key", "k", "--json") for _ in range(2))
    assert (first.status, first.err, first.objects[0]["status"]) == (0, "", "sent")
    assert again.objects == first.objects and "already recorded" in again.err
    cli("send", "qa:ann", "Other", "--key", "k").assert_rejected("'k'", "other content")
    assert cli.list_texts() == ["Hi"]


def test_options_reach_the_chat_and_the_ledger(cli):
    (cli.directory / "a.txt").write_text("bytes")
    options = ("--plain", "--silent", "--tag", "t", "--attach", "a.txt", "--key", "k")
    assert cli("send", "qa:ann", "-", *options, stdin="**é**\n".encode()).status == 0
    cli("send", "qa:bob", "untagged")
    (shown,) = cli.list_posts("ann")
    assert (shown.text, shown.silent, shown.data) == ("**é**", True, b"bytes")
    assert cli.list_field("key", "--tag", "t") == ["k"]
    assert cli("history", "k", "--json").objects[0]["data"]["intent"]["relation"] == {"kind": "system", "reason": "cli"}


@pytest.mark.parametrize(("flags", "expected"), [((), None), (("--attach-images",), "https://files.invalid/a.png")])
def test_image_is_attached_only_with_attach_images(cli, flags, expected):
    text = "See ![chart](https://files.invalid/a.png)"
    assert cli("send", "qa:ann", text, *flags).status == 0
    assert cli("send", "--file", "-", *flags, stdin=f"to,text\nqa:bob,{text}\n".encode()).status == 0
    assert [shown.file for chat in ("ann", "bob") for shown in cli.list_posts(chat)] == [expected, expected]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "pass an address"),
        (("qa:ann",), "pass an address"),
        (("qaa:ann", "x"), "did you mean 'qa'"),
        (("ann", "x"), "channel:target"),
        (("qa:ann", "x", "--attach", "gone.png"), "gone.png"),
        (("qa:ann", "x", "--timeout", "nan"), "--timeout"),
        (("qa:ann", "-"), "not UTF-8"),
        (("qa:ann", "--file", "rows"), "--file takes no"),
        (("--file", "gone.csv"), "cannot read gone.csv"),
    ],
)
def test_invalid_input_is_rejected_in_one_line(cli, arguments, cause):
    cli("send", *arguments, stdin=b"\xff").assert_rejected(cause)
    assert cli.list_field("id") == []


def test_no_wait_only_records_and_run_sends_it(cli):
    result = cli("send", "qa:ann", "Later", "--no-wait")
    assert result.status == 0 and result.out.startswith("queued ") and "--no-wait" in result.err
    assert cli.list_texts() == []
    assert cli("run", "--until-idle").status == 0
    assert cli.list_texts() == ["Later"]


def test_send_needs_only_its_own_channels_secret(cli, telegram, monkeypatch):
    monkeypatch.delenv("BOT_TOKEN")
    assert cli("send", "qa:ann", "Hi").status == 0
    cli("send", "tg:1", "Hi").assert_rejected("BOT_TOKEN")


def test_disabled_durability_sends_without_a_record_and_warns(cli):
    cli.configure('durability = "disabled"\n' + (cli.directory / "sendledger.toml").read_text())
    assert "no record" in cli("send", "qa:ann", "Hi").err
    assert (cli.list_texts(), cli.list_field("id")) == (["Hi"], [])


def test_running_worker_sends_the_message(cli, enter_in_thread):
    bot = QA()
    enter_in_thread(Messages(channels={"qa": bot}))
    result = cli("send", "qa:ann", "Hi")
    assert result.out.startswith("sent ")
    assert (bot.platform.texts(), cli.list_texts()) == (["Hi"], [])


def test_timeout_leaves_the_message_queued_and_prints_the_reason(cli, telegram):
    async def start_cooldown():
        async with Messages.from_config() as messages:
            for to in ("tg:1", "tg:2", "tg:3"):  # The third chat widens the cooldown to the account.
                telegram.fail(429, retry_after=60)
                await wait_for_event(messages, (await messages.enqueue(to, "First")).id, "retry_scheduled")

    asyncio.run(start_cooldown())
    result = cli("send", "tg:1", "Hi", "--timeout", "0.5")
    assert result.status == 0 and result.out.startswith("queued ")
    assert "no outcome in 0.5 s" in result.err and "cooling down" in result.err
    assert "cooling down" in cli("status").out


def test_auth_failure_ends_the_wait_and_pauses_the_channel(cli, telegram):
    telegram.revoke()
    result = cli("send", "tg:1", "Hi")
    assert (
        result.out.startswith("queued ")
        and "accepts its credentials again" in result.err
        and TOKEN not in result.out + result.err
    )
    (status,) = cli("status", "--json").objects
    assert status["counts"]["pending"] == 1
    assert [channel["paused"] for channel in status["channels"]] == [None, "auth"]
    telegram.revoke(False)
    assert cli("resume", "tg").out == "tg is resumed\n"
    cli("run", "--until-idle")
    assert telegram.texts(1) == ["Hi"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_completes_the_call_in_flight(cli, stop):
    (cli.directory / "rows").write_text("to,text\nqa:ann,one\nqa:ann,two\n")
    process = cli.start("send", "--file", "rows", program=[blocking_command.__file__])
    asyncio.run(wait_until(lambda: cli.list_texts() or process.poll() is not None))
    process.send_signal(stop)
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "1 sent, 1 queued\n") and "interrupted" in err
    assert cli.list_field("status") == ["sent", "pending"]
