import asyncio
import sys
from contextlib import closing

import pytest

from sendledger import Body, Messages
from sendledger.adapters.qa import QA
from sendledger.replay.hooks import MAX_HOOK_ATTEMPTS
from sendledger.replay.outbound import consumer
from sendledger.testkit import Sandbox
from tests.support.engines import NO_RECONCILE, create_qa, create_rejection, list_calls
from tests.support.wait import wait_for_event

pytestmark = pytest.mark.both_databases

POST_SEND_HOOKS = ("after_send_success", "after_commit", "on_failed", "on_unknown")


def record_hook_calls(messages):
    hook_calls = []
    for name in POST_SEND_HOOKS:
        getattr(messages, name)(lambda message, result, name=name: hook_calls.append(name))
    return hook_calls


@pytest.mark.parametrize(
    ("rewrite", "status", "expected_texts"),
    [
        (None, "sent", ["hello"]),
        ("new", "sent", ["new"]),
        (Body("*new*", plain=True), "sent", ["*new*"]),
        (False, "suppressed", []),
    ],
)
async def test_before_send_can_rewrite_or_veto(start, rewrite, status, expected_texts):
    channel = create_qa()
    messages = await start(channel)
    messages.before_send(lambda message: rewrite)
    assert ((await messages.send("qa:ann", "hello")).status, channel.platform.texts()) == (status, expected_texts)


async def test_retry_does_not_run_before_send_again(start):
    channel, versions = create_qa(), iter(["first version", "second version"])
    channel.platform.fail(create_rejection("transient"))
    messages = await start(channel)
    messages.before_send(lambda message: next(versions))
    await messages.send("qa:ann", "hello")
    assert channel.platform.texts() == ["first version"]


@pytest.mark.parametrize(
    "hook",
    [
        lambda _: 1 / 0,
        lambda _: Body("\ud800", plain=True),
        lambda _: Body(None),
        lambda _: Body("a", native={"b": object()}),
    ],
    ids=["raises", "unencodable", "wrong type", "unstorable"],
)
async def test_before_send_error_fails_message_without_sending(start, hook):
    channel = create_qa()
    messages = await start(channel)
    messages.before_send(hook)
    assert ((await messages.send("qa:ann", "hello")).status, list_calls(channel)) == ("failed", [])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(None, POST_SEND_HOOKS[:2]), ("permission", POST_SEND_HOOKS[2:3]), ("conflict", POST_SEND_HOOKS[3:])],
)
async def test_each_outcome_runs_its_hooks(start, kind, expected):
    channel = create_qa(**NO_RECONCILE)
    if kind:
        channel.platform.fail(create_rejection(kind))
    messages = await start(channel)
    hook_calls = record_hook_calls(messages)
    await messages.send("qa:ann", "hello")
    await messages.until_idle()
    assert tuple(hook_calls) == expected


@pytest.mark.parametrize("error", [RuntimeError, asyncio.CancelledError])
@pytest.mark.parametrize("name", POST_SEND_HOOKS[:2])
async def test_failing_hook_has_bounded_retries_and_causes_no_resend(start, name, error):
    channel, attempts = create_qa(), []
    messages = await start(channel)

    @getattr(messages, name)
    async def raise_error(message, result):
        attempts.append(message.id)
        raise error("broken")

    result = await messages.send("qa:ann", "hello")
    assert result.status == "sent"
    event_type = "receipt_committed" if name == "after_send_success" else "acked"
    assert (await wait_for_event(messages, result.id, event_type)).hook_errors == (
        f"{name} hook: {error.__name__}: broken",
    )
    assert (len(attempts), len(list_calls(channel))) == (MAX_HOOK_ATTEMPTS, 1)


async def test_hook_cancelled_by_shutdown_runs_again_after_restart(database_url, monkeypatch):
    monkeypatch.setattr(consumer, "GRACE_SECONDS", -30)
    channel = create_qa()
    async with Messages(database_url, {"qa": channel}) as messages:
        messages.after_commit(lambda message, result: asyncio.Event().wait())
        for text in ("first", "second"):
            await messages.enqueue("qa:ann", text, key=text)
            await wait_for_event(messages, text, "receipt_committed")
    messages = Messages(database_url, {"qa": channel})
    hook_calls = record_hook_calls(messages)
    await messages.run(until_idle=True)
    assert (hook_calls.count("after_commit"), len(list_calls(channel))) == (2, 2)


async def test_post_send_hook_can_send_to_same_conversation(start):
    channel, notices = create_qa(), []
    channel.platform.fail(create_rejection("permission"))
    messages = await start(channel)
    hook_calls = record_hook_calls(messages)

    @messages.on_failed
    async def send_notice(message, result):
        notices.append((await messages.send("qa:ann", "that did not work", timeout=600)).status)

    await messages.send("qa:ann", "hello")
    await messages.until_idle()
    assert (notices, channel.platform.texts()) == (["sent"], ["that did not work"])
    assert hook_calls == ["on_failed", "after_send_success", "after_commit"]


async def test_adapter_hooks_run_after_operator_resolves_as_sent(start):
    class CachingAdapter(QA):
        async def after_send_success(self, intent, receipt):
            cached_ids.append(receipt.primary_id)

    cached_ids, channel = [], CachingAdapter(**NO_RECONCILE)
    channel.platform.lose_answer()
    messages = await start(channel)
    await messages.state.resolve((await messages.send("qa:ann", "hello")).id, sent=True, platform_id="1")
    await messages.until_idle()
    assert cached_ids == ["1"]


@pytest.mark.parametrize("hook", [lambda message: message, lambda message: sys.exit(1)], ids=["wrong type", "exit"])
async def test_invalid_before_send_result_fails_message(start, hook):
    messages = await start(channel := create_qa())
    messages.before_send(hook)
    assert ((await messages.send("qa:ann", "secret")).status, channel.platform.texts()) == ("failed", [])


async def test_before_send_hook_can_send_to_same_chat(start):
    messages = await start(channel := create_qa())

    @messages.before_send
    async def send_notice(message):
        if message.body.text == "hello":
            await messages.send("qa:ann", "notice")

    assert (await messages.send("qa:ann", "hello")).status == "sent"
    await messages.until_idle()
    assert channel.platform.texts() == ["hello", "notice"]


async def test_every_hook_sees_key_and_tags(start):
    channel, hook_inputs = create_qa(**NO_RECONCILE), set()
    messages = await start(channel)
    for name in ("before_send", *POST_SEND_HOOKS):
        getattr(messages, name)(lambda message, *_, name=name: hook_inputs.add((name, message.key, message.tags)))
    await messages.send("qa:ann", "text", key="sent", tags=["a", "b"])
    channel.platform.fail(create_rejection("permission"))
    await messages.send("qa:ann", "text", key="failed", tags=["c"], durability="disabled")
    channel.platform.lose_answer()
    await messages.send("qa:ann", "text", key="unknown")
    await messages.until_idle()
    assert hook_inputs == {
        *((name, "sent", ("a", "b")) for name in ("before_send", "after_send_success", "after_commit")),
        *((name, "failed", ("c",)) for name in ("before_send", "on_failed")),
        *((name, "unknown", ()) for name in ("before_send", "on_unknown")),
    }


def test_preview_hook_sees_key_and_tags_in_sandbox():
    hook_inputs = []

    async def stream_text(messages):
        async with messages.live("qa:ann", key="answer", tags=["model"]) as live:
            await live.append("preview of the answer")
            await asyncio.sleep(10)
            await live.finish("final")

    def record_message(message):
        hook_inputs.append((message.body.text.split()[0], message.key, message.tags))

    with closing(Sandbox()) as sandbox:
        sandbox.start(lambda messages: messages.before_send(record_message))
        sandbox.run(stream_text)
    assert set(hook_inputs) == {(text, "answer", ("model",)) for text in ("preview", "final")}


def test_hook_that_fails_for_a_preview_ends_only_the_previews(sendledger_sandbox, caplog):
    def reject_partial_text(message):
        if message.body.text != "final":
            raise ValueError("the text is incomplete")

    async def stream_text(messages):
        async with messages.live("qa:ann") as live:
            await live.append("preview of the answer")
            await asyncio.sleep(10)
            await live.finish("final")

    sendledger_sandbox.start(lambda messages: messages.before_send(reject_partial_text))
    sendledger_sandbox.run(stream_text)
    assert (sendledger_sandbox.platform.texts(), "the before_send hook failed" in caplog.text) == (["final"], True)
    assert [record.failed_task for record in caplog.records if hasattr(record, "failed_task")] == []
