import asyncio
import os
from contextlib import closing
from datetime import timedelta

import pytest

from sendledger import InvalidConfig, InvalidMessage, Messages, NotRunning
from sendledger.adapters import Failure
from sendledger.adapters.irc import IRC
from sendledger.adapters.telegram import Telegram
from sendledger.testkit import Sandbox, load_bot


@pytest.fixture
def messages(tmp_path):
    channels = {"tg": Telegram("1:a"), "irc": IRC(host="irc.invalid", nick="ledger", channels=["#ops"])}
    yield Messages(f"sqlite:///{tmp_path}/real.db", channels)
    assert not list(tmp_path.glob("real.db*"))


@pytest.fixture
def sandbox(messages, sendledger_sandbox):
    return sendledger_sandbox


async def echo(inbound):
    await inbound.reply(inbound.text)


def test_readme_bot_passes_crash_test_without_token(write_bot, crash_test, tmp_path):
    def assert_one_answer(sandbox):
        sandbox.say("tg:12345", "2 < 3")
        [answer] = sandbox.platform.shown("tg:12345")
        assert (answer.text, answer.markup) == ("You said: 2 < 3", "<b>You said:</b> 2 &lt; 3")

    write_bot()
    assert "after the platform's send in 'tg:12345'" in crash_test(load_bot("bot:messages"), assert_one_answer)
    assert "TELEGRAM_TOKEN" not in os.environ
    assert not list(tmp_path.glob("*.db*"))


def test_unkeyed_send_through_global_object_is_detected(messages, crash_test):
    @messages.on_message
    async def greet(inbound):
        await messages.send(inbound.address, "Hello")

    def assert_one_greeting(sandbox):
        sandbox.say("tg:1", "Hi")
        assert sandbox.platform.texts() == ["Hello"]

    with pytest.raises(AssertionError, match=r"a crash after the commit of outbound\.intent_recorded"):
        crash_test(messages, assert_one_greeting)


def test_captured_state_and_hooks_follow_crash(messages, sandbox):
    state = messages.state
    messages.before_send(lambda message: f"{message.body.text}!")

    @messages.on_message
    async def count(inbound):
        await inbound.reply(str(len(await state.list(direction="inbound"))))

    sandbox.start(messages)
    sandbox.say("tg:1", "a")
    sandbox.crash()
    sandbox.say("irc:Ada", "b")
    assert (sandbox.platform.texts("tg"), sandbox.platform.texts("irc:ADA")) == (["1!"], ["2!"])


def test_close_restores_object(tmp_path):
    messages = Messages(f"sqlite:///{tmp_path}/real.db", {"tg": (adapter := Telegram("1:a"))})
    messages.on_message(echo)
    attributes = dict(vars(messages))
    with closing(Sandbox()) as sandbox, closing(Sandbox()) as other:
        sandbox.start(messages)
        sandbox.say("tg:1", "a")
        with pytest.raises(NotRunning, match="other sandbox"):
            other.start(messages)

    assert vars(messages) == attributes
    assert messages.channels["tg"] is adapter
    messages.enqueue_sync("tg:1", "real")
    assert asyncio.run(messages.state.counts()) == {"pending": 1}
    assert (tmp_path / "real.db").exists()


def test_closed_sandbox_cannot_bind_object_again(messages, sandbox):
    adapter = messages.channels["tg"]
    sandbox.start(messages)
    sandbox.close()
    for call in (sandbox.settle, sandbox.crash, lambda: sandbox.start(messages)):
        with pytest.raises(NotRunning, match="the sandbox is closed"):
            call()

    assert messages.channels["tg"] is adapter


@pytest.mark.parametrize("seconds", [-1, float("inf"), float("nan"), timedelta(hours=1)])
def test_advance_rejects_invalid_duration(sandbox, seconds):
    sandbox.start()
    with pytest.raises(ValueError, match="seconds must be a finite number"):
        sandbox.advance(seconds)


def test_handler_error_is_raised_by_default(messages, sandbox):
    @messages.on_message
    async def divide(inbound):
        await inbound.reply(str(1 / int(inbound.text)))

    sandbox.start(messages)
    with pytest.raises(ZeroDivisionError, match="handler of tg:1, on attempt 1"):
        sandbox.say("tg:1", "0")


def test_handler_error_becomes_dead_letter_on_request(messages, sandbox):
    @messages.on_message
    async def fail(inbound):
        raise ValueError

    sandbox.start(messages, raise_errors=False)
    sandbox.say("tg:1", "a")
    assert len(sandbox.run(lambda messages: messages.state.list(status="dead_letter"))) == 1


def test_each_channel_keeps_its_guarantee_and_validation(messages, sandbox):
    sandbox.start(messages)
    sandbox.platform.lose_answer(times=2)
    results = [sandbox.run(lambda messages, to=to: messages.send(to, "a", timeout=600)) for to in ("tg:1", "irc:#ops")]
    assert [result.status for result in results] == ["sent", "unknown"]
    assert sandbox.platform.texts() == ["a", "a"]
    with pytest.raises(InvalidMessage, match="no buttons"):
        sandbox.run(lambda messages: messages.send("irc:#ops", "a", buttons=["b"]))


def test_fault_applies_to_one_channel(messages, sandbox):
    messages.on_message(echo)
    sandbox.start(messages)
    sandbox.platform.fail(Failure("permission", "blocked", not_posted=True), chat="irc")
    sandbox.say("tg:1", "a")
    sandbox.say("irc:ada", "b")
    assert sandbox.platform.texts() == ["a"]


@pytest.mark.parametrize("address", ["12345", "tg:ada lovelace", "slack:C1"])
def test_invalid_address_is_rejected(messages, sandbox, address):
    sandbox.start(messages)
    for method in (sandbox.say, sandbox.platform.texts):
        with pytest.raises(InvalidMessage):
            method(address)


def test_invalid_arguments_are_rejected(messages, sandbox):
    with pytest.raises(TypeError, match="reconcile"):
        sandbox.start(messages, reconcile=False)
    with pytest.raises(TypeError, match="bot:messages"):
        sandbox.start("bot:messages")


def test_recorded_event_is_delivered_unchanged(messages):
    @messages.on_message
    async def react(inbound):
        await inbound.reply(f"{inbound.sender.id} {inbound.text}")
        await messages.add_reaction(inbound.id, "👍")

    with closing(Sandbox()) as sandbox:
        sandbox.start(messages)
        sandbox.say("tg:1", "first")
        sandbox.say("tg:-5", "@bot hi", sender="7")
        summary = sandbox.run(lambda messages: messages.state.list(direction="inbound", sender="tg:7"))[0]
        incoming = sandbox.run(lambda messages: messages.state.inbound(summary.id)).envelope.incoming
    with closing(Sandbox()) as sandbox:
        sandbox.start(messages)
        update = sandbox.deliver("tg", incoming)
        sandbox.deliver("tg", incoming)
        assert sandbox.platform.texts("tg:-5") == ["7 @bot hi"]
        assert sandbox.platform.list_reactions(update) == ["👍"]


def test_maintenance_methods_work(messages, sandbox, tmp_path):
    messages.on_message(echo)
    sandbox.start(messages)
    sandbox.say("tg:1", "a")
    sandbox.say("tg:2", "b")
    assert sandbox.run(lambda messages: messages.state.rebuild()) >= 4
    checkpoint = sandbox.run(lambda messages: messages.state.checkpoint())
    assert sandbox.run(lambda messages: messages.state.backup(tmp_path / "backup.db")) > 0
    assert sandbox.run(lambda messages: messages.state.erase("tg:1")) == 2
    assert not sandbox.run(lambda messages: messages.state.verify(checkpoints=checkpoint)).problems
    assert sandbox.run(lambda messages: messages.state.prune(sandbox.now + 1)) == 2
    sandbox.say("tg:1", "c")
    assert sandbox.platform.texts() == ["a", "b", "c"]
    assert asyncio.run(Messages(f"sqlite:///{tmp_path}/backup.db").state.counts())["sent"] == 2


def test_another_ledger_is_copied_into_sandbox(messages, sandbox, tmp_path):
    source = Messages(url := f"sqlite:///{tmp_path}/source.db", messages.channels)
    queued = source.enqueue_sync("tg:1", "a")
    sandbox.start(messages)
    assert sandbox.run(lambda messages: messages.state.copy_from(url)) == 1
    assert sandbox.run(lambda messages: messages.state.get(queued.id)).intent.body.text == "a"


def test_interrupted_preview_keeps_visible_text(messages, sandbox):
    @messages.on_message
    async def write_preview(inbound):
        if inbound.attempt == 1:
            async with messages.live(inbound.address) as live:
                await live.append("**a** < b")
                await asyncio.Event().wait()

    sandbox.start(messages)
    sandbox.platform.say("tg:-5", "@bot hi")
    sandbox.advance(10)
    sandbox.crash()
    sandbox.settle()
    [preview] = sandbox.platform.shown()
    assert (preview.text, preview.markup) == ("a < b\n(interrupted)", "<b>a</b> &lt; b\n(interrupted)")


def test_load_bot_reports_unusable_placeholder(write_bot):
    write_bot("import os, sendledger\nmessages = sendledger.Messages(durability=os.environ['BOT_DURABILITY'])")
    with pytest.raises(InvalidConfig, match="set BOT_DURABILITY"):
        load_bot("bot:messages")


def test_load_bot_keeps_optional_variables_unset_and_other_errors(write_bot):
    write_bot("import os\nassert os.environ.get('BOT_OPTION') is None and 'BOT_OPTION' not in os.environ\n{}['key']")
    with pytest.raises(KeyError, match="key"):
        load_bot("bot:messages")
