"""`sendledger check --send`. tests/support/send_check.py covers each adapter's fake server."""

import asyncio
import json
import signal
import sys

import pytest

from sendledger import Failure, InvalidMessage, Messages
from sendledger.adapters import ReceiptPart, Verdict
from sendledger.adapters.qa import QA
from sendledger.ops.check.send_check import SendCheck
from tests.support.engines import create_rejection
from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_until

from .conftest import QA_CHANNEL

OPTIONS = {"timeout": 1.0, "settle": 0, "backoff": 0.01, "max_backoff": 0.02, "rate_limit": False}
BOT_SOURCE = """
from sendledger import Messages
from sendledger.adapters.qa import QA

messages = Messages(channels={"qa": QA("chat.jsonl")})


@messages.on_message
async def answer(inbound):
    await inbound.reply("answer")
"""


async def run_check(qa):
    await (check := SendCheck(qa, "qa:ann")).run(lambda result: None)
    return check


def get_failures(check):
    return {result.step: result.detail for result in check.results if result.status == "failed"}


def get_statuses(result):
    return [step["status"] for step in result.objects[0]["steps"]]


def test_telegram_is_probed_and_its_updates_and_queue_are_untouched(cli, telegram):
    cli("send", "tg:1", "queued", "--no-wait")
    events = cli("checkpoint").out
    telegram.say(1, "unread")
    result = cli("check", "--send", "tg:1")
    assert result.status == 0 and result.err.count("\n") == 1, result
    assert [line.split()[:2] for line in result.out.splitlines()[:5]] == [
        *(["send", "ok"], ["edit", "ok"], ["reconcile", "ok"], ["deduplicate", "unsupported"], ["delete", "ok"])
    ]
    assert result.out.endswith("Nothing is left in the chat.\n")
    assert telegram.texts(1) == []
    methods = {request.method for request in telegram.requests}
    assert methods == {"getMe", "sendMessage", "editMessageText", "editMessageLiveLocation", "deleteMessage"}
    assert cli("checkpoint").out == events


def test_unrecognised_probe_response_fails_and_the_messages_are_deleted(cli, telegram):
    telegram.fail(400, "Bad Request: something new", method="editMessageLiveLocation")
    result = cli("check", "--send", "tg:1", "--json")
    assert (result.status, get_statuses(result)) == (1, ["ok", "ok", "failed", "unsupported", "ok"])
    assert "not recognised" in result.objects[0]["steps"][2]["detail"]
    assert result.objects[0]["remaining"] == telegram.texts(1) == []


def test_rejected_token_fails_at_once_and_is_redacted(cli, telegram):
    telegram.fail(401, f"Unauthorized: {TOKEN}", times=1000)
    result = cli("check", "--send", "tg:1", "--json")
    assert (result.status, get_statuses(result)) == (1, ["failed", *["skipped"] * 4])
    assert "Unauthorized" in result.out and TOKEN not in result.out + result.err
    assert result.objects[0]["remaining"] == []


def test_channel_without_deletes_lists_what_remains(cli):
    cli.configure(QA_CHANNEL + "delete = false\nreconcile = false\n")
    result, (post,) = cli("check", "--send", "qa:ann"), cli.list_posts()
    assert result.status == 0 and "cannot delete" in result.out and "an interrupted send is held" in result.out
    assert result.out.endswith(f"Left in the chat:\n  {post.text} (message {post.id})\n")
    assert not list(cli.directory.glob("*.db"))


def test_application_is_checked_without_its_handlers(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (cli.directory / "sendledger.toml").unlink()
    (cli.directory / "checked_bot.py").write_text(BOT_SOURCE)
    QA("chat.jsonl").platform.say("ann", "question")
    assert cli("check", "checked_bot:messages", "--json").objects[0]["channel"] == "qa"
    result = cli("check", "checked_bot:messages", "--send", "qa:ann", "--json")
    assert (result.status, get_statuses(result)) == (0, ["ok", "ok", "ok", "unsupported", "ok"])
    assert cli.list_texts() == [] and not list(cli.directory.glob("*.db"))


def test_invalid_address_is_rejected(cli):
    cli("check", "--send", "qq:ann").assert_rejected("unknown channel 'qq'")
    cli("check", "--send", "qa:ann/").assert_rejected("'ann/'")
    assert cli.list_texts() == []


def test_running_worker_keeps_its_channel(cli, enter_in_thread, monkeypatch):
    enter_in_thread(Messages.from_config())
    assert cli("check", "--send", "qa:ann").status == 0
    assert cli("status", "--json").objects[0]["channels"][0]["has_worker"]
    monkeypatch.setattr(QA, "spreads", False)
    cli("check", "--send", "qa:ann").assert_rejected("only one connection")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
async def test_signal_during_a_send_reports_the_posted_message(cli, signal_number):
    cli.configure(QA_CHANNEL + "latency = 1\n")
    process = cli.start("check", "--send", "qa:ann", "--json")
    await wait_until(cli.list_posts)
    process.send_signal(signal_number)
    report = json.loads(process.communicate()[0])
    assert (process.returncode, report["ok"]) == (1, False)
    assert "interrupted" in [step["status"] for step in report["steps"]]
    assert [item["platform_id"] for item in report["remaining"]] == [post.id for post in cli.list_posts()]


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (Verdict("not_sent"), "the lookup missed message"),
        (Verdict("unresolved", detail="no history"), "no history"),
        (Verdict("sent", (ReceiptPart("1"),)), "found message 1 instead of"),
    ],
)
async def test_wrong_lookup_fails_without_a_duplicate_or_a_foreign_delete(sqlite_url, verdict, expected):
    class WrongLookup(QA):
        async def reconcile(self, call):
            return verdict

    qa = WrongLookup(**OPTIONS)
    async with Messages(sqlite_url, {"qa": qa}) as messages:
        assert (await messages.send("qa:ann", "earlier")).receipt.primary_id == "1"
    check = await run_check(qa)
    assert list(get_failures(check)) == ["reconcile"] and expected in get_failures(check)["reconcile"]
    assert qa.platform.calls.count(("send", "ann")) == 3
    assert [post.text for post in qa.platform.shown()] == ["earlier"]


async def test_lookup_without_permission_fails():
    qa = QA(**OPTIONS)
    qa.platform.fail(create_rejection("permission"), method="reconcile", times=float("inf"))
    assert "the lookup failed with permission" in get_failures(await run_check(qa))["reconcile"]


async def test_ignored_idempotency_key_fails_and_both_copies_are_deleted():
    class IgnoredKey(QA):
        async def send(self, call):
            call.message_id += str(len(self.platform.calls))
            return await super().send(call)

    qa = IgnoredKey(idempotency_window=300, reconcile=False, **OPTIONS)
    check = await run_check(qa)
    assert get_failures(check) == {"deduplicate": "the retry posted message 3, a duplicate of message 2"}
    assert qa.platform.shown() == check.list_remaining() == []


async def test_failed_edit_and_delete_leave_the_other_steps_running():
    qa = QA(**OPTIONS)
    for method in ("edit", "delete"):
        qa.platform.fail(create_rejection("permission"), method=method)
    check, (post,) = await run_check(qa), qa.platform.shown()
    assert list(get_failures(check)) == ["edit", "delete"] and not check.has_passed
    assert check.list_remaining() == [(post.text, post.id, True)]


@pytest.mark.parametrize(("step", "remaining_count"), [("edit", 0), ("delete", 2)])
async def test_exception_fails_only_its_step(monkeypatch, step, remaining_count):
    async def reject_call(*arguments, **options):
        raise InvalidMessage("not in this chat")

    monkeypatch.setattr(Messages, step, reject_call)
    check = await run_check(qa := QA(**OPTIONS))
    assert list(get_failures(check)) == [step] and "not in this chat" in get_failures(check)[step]
    assert len(check.list_remaining()) == len(qa.platform.shown()) == remaining_count


async def test_lost_response_is_reported_as_possibly_in_the_chat():
    qa = QA(reconcile=False, on_unknown="resend", **OPTIONS)
    qa.platform.lose_answer()
    check, (post,) = await run_check(qa), qa.platform.shown()
    assert list(get_failures(check)) == ["send"]
    assert check.list_remaining() == [(post.text, None, False)]


async def test_delete_with_an_unknown_outcome_is_reported_as_unconfirmed():
    qa = QA(reconcile=False, **OPTIONS)
    qa.platform.fail(Failure("transient", "connection reset"), method="delete", times=float("inf"))
    check, (post,) = await run_check(qa), qa.platform.shown()
    assert check.list_remaining() == [(post.text, post.id, False)]


async def test_cancellation_between_posts_reports_both():
    qa = QA(**OPTIONS)

    async def cancel_check(call):
        if not task.cancelling():
            task.cancel()
        return Verdict("unresolved")

    qa.reconcile, check = cancel_check, SendCheck(qa, "qa:ann")
    with pytest.raises(asyncio.CancelledError):
        await (task := asyncio.create_task(check.run(lambda result: None)))
    assert [result.status for result in check.results] == ["ok", "ok", "interrupted", "skipped", "skipped"]
    assert check.list_remaining() == [(post.text, post.id, True) for post in qa.platform.shown()]
