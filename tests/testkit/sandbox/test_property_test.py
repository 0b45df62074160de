import asyncio
import re
from contextlib import closing
from itertools import count

import pytest
from hypothesis import strategies as st

from sendledger import Failure, Messages
from sendledger.adapters.qa import QA
from sendledger.domain.errors import InvalidMessage
from sendledger.testkit import Sandbox, load_bot, property_test
from sendledger.testkit.machines.bot.actions import SETTLE, Press, Redeliver, Say
from sendledger.testkit.machines.bot.example import BotUnderTest, Example, format_test, run_script
from sendledger.testkit.machines.bot.shrinker import Shrinker
from tests.testkit.sandbox.shop_bot import Shop

TEXTS = ["hi", "buy", "help"]


def find_failure(*arguments, namespace, **options):
    """Return the message of the failure of `property_test`, called with the variables of `namespace`."""
    variables = namespace | {"_call": (property_test, arguments, options)}
    with pytest.raises(AssertionError) as error:
        exec("_call[0](*_call[1], **_call[2])", variables)
    return str(error.value)


def list_actions(report):
    return re.search(r"sandbox\.start\(.*?\n(.*)    sandbox\.check_invariants", report, re.DOTALL)[1].splitlines()


def run_printed_test(report, namespace):
    exec(report.partition("):\n\n")[2], variables := dict(namespace))
    with closing(Sandbox()) as sandbox:
        variables["test_regression"](sandbox)


def setup_echo(messages):
    @messages.on_message
    async def echo(inbound):
        await inbound.reply("echo")


@pytest.mark.parametrize(
    ("bug", "expected_error"),
    [
        ("unkeyed_send", "duplicate: 'A ticket is sold' appears 2 times"),
        ("effect_outside_step", "a customer is charged twice"),
        ("race_between_chats", "more tickets are sold than exist"),
    ],
)
def test_planted_bug_is_found_and_printed_as_a_short_test(bug, expected_error):
    shop = Shop(bug)
    report = find_failure(shop.messages, TEXTS, check=shop.check, reset=shop.reset, namespace={"shop": shop})

    assert report.startswith(expected_error)
    assert len(list_actions(report)) <= 6
    with pytest.raises(AssertionError, match=expected_error):
        run_printed_test(report, {"shop": Shop(bug)})
    run_printed_test(report, {"shop": Shop()})


def test_corrected_bot_passes_every_kind_of_action(monkeypatch):
    shop, statements, perform = Shop(), [], Example.perform
    monkeypatch.setattr(
        Example, "perform", lambda self, action: statements.append(action.format()) or perform(self, action)
    )

    property_test(shop.messages, TEXTS, check=shop.check, reset=shop.reset)

    calls = {statement.partition("(")[0].rpartition(".")[2] for statement in statements}
    assert calls >= {"say", "redeliver", "fail", "crash", "crash_at", "advance"}


def test_handler_exception_is_shrunk_to_the_simplest_text():
    async def parse(inbound):
        await inbound.reply(str(100 // (len(inbound.text) < 3)))

    def setup(messages):
        messages.on_message(parse)

    report = find_failure(setup, st.text("abc"), chats=["ada"], namespace={"setup": setup})

    assert report.startswith("ZeroDivisionError")
    assert list_actions(report) == ["    sandbox.platform.say('ada', 'aaa')"]
    with pytest.raises(ZeroDivisionError):
        run_printed_test(report, {"setup": setup})


def test_question_in_a_group_is_answered_by_a_person_who_was_asked():
    def setup(messages):
        @messages.on_message
        async def refund(inbound):
            approval = await inbound.ask("Refund?", to="qa:#managers", person="kim")
            assert not approval, "approved"

    report = find_failure(setup, [{"text": "refund", "sender": "ann"}], chats=["#shop"], namespace={"setup": setup})

    assert [action.strip() for action in list_actions(report)] == [
        "sandbox.platform.say('#shop', 'refund', sender='ann')",
        "sandbox.settle()",
        "sandbox.platform.press(sandbox.platform.shown('#managers')[-1], 'Yes', sender='kim')",
    ]
    with pytest.raises(AssertionError, match="approved"):
        run_printed_test(report, {"setup": setup})


def test_given_failure_is_injected_and_printed():
    def setup(messages):
        @messages.on_message
        async def answer(inbound):
            if (await inbound.reply("Hello")).status == "failed":
                pytest.fail("blocked")

    failures = [Failure("permission", "blocked", not_posted=True)]
    report = find_failure(setup, TEXTS, failures=failures, text_limit=100, namespace={"setup": setup})

    assert "sandbox.start(setup, raise_errors=True, text_limit=100)" in report
    assert "fail(Failure('permission', 'blocked', not_posted=True), method='send')" in report
    with pytest.raises(pytest.fail.Exception, match="blocked"):
        run_printed_test(report, {"setup": setup})


def test_redelivery_is_printed_with_its_update():
    def check(sandbox):
        ids = [update.id for update in sandbox.platform.list_updates("ada", 0, 100)]
        assert len(ids) == len(set(ids)), "redelivered"

    namespace = {"setup_echo": setup_echo, "check": check}
    report = find_failure(setup_echo, ["hi"], chats=["ada"], check=check, namespace=namespace)

    assert [action.strip() for action in list_actions(report)] == [
        "update_1 = sandbox.platform.say('ada', 'hi')",
        "sandbox.platform.redeliver(update_1)",
    ]
    with pytest.raises(AssertionError, match="redelivered"):
        run_printed_test(report, namespace)


def test_press_of_older_message_is_shrunk_to_the_newest():
    def setup(messages):
        @messages.on_message
        async def refund(inbound):
            assert not await inbound.ask("Refund?")

    subject = BotUnderTest(setup, None, None, {})
    script = (Say(1, "ada", "hi"), Say(2, "ada", "hi"), SETTLE, Press("ada", -2, "Yes", None))

    shrunk = Shrinker(subject, run_script(subject, script)).shrink(st.just("hi"))

    assert shrunk.script[1:] == (SETTLE, Press("ada", -1, "Yes", None))


def test_printed_updates_are_numbered_from_one():
    test = format_test(BotUnderTest(setup_echo, None, None, {}), (Say(7, "ada", "hi"), Redeliver(7)), {})
    assert re.findall(r"update_\d", test) == ["update_1", "update_1"]


def test_seed_determines_the_examples():
    def list_traces(seed):
        traces = []
        property_test(
            setup_echo,
            check=lambda sandbox: traces.append(sandbox.env.format_trace()),
            seed=seed,
            max_examples=3,
            max_steps=3,
        )
        return traces

    assert list_traces(1) == list_traces(1) != list_traces(2)


def test_state_that_outlasts_an_example_is_reported():
    shop = Shop()

    with pytest.raises(AssertionError, match="because of an earlier one: pass a reset function"):
        property_test(shop.messages, ["buy"], check=shop.check)


def test_failure_that_does_not_recur_is_reported():
    calls = count()

    def check(sandbox):
        assert next(calls) != 1

    with pytest.raises(AssertionError, match="did not recur"):
        property_test(setup_echo, check=check)


def test_on_start_recreates_a_lock_that_a_crash_leaves_acquired():
    messages, locks = Messages("sqlite:///unused.db", {"qa": QA()}), []

    @messages.on_message
    async def answer(inbound):
        async with locks[-1]:
            await inbound.reply("Hello")

    def create_lock():
        locks.append(asyncio.Lock())

    with pytest.raises(AssertionError, match="recreate it in on_start"):
        property_test(messages, ["hi"], reset=create_lock, max_examples=5)
    property_test(messages, ["hi"], on_start=create_lock, max_examples=5)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"says": "hi"}, TypeError, "says must be .*, got 'hi'"),
        ({"says": []}, TypeError, r"says must be .*, got \[\]"),
        ({"says": st.just(1)}, TypeError, "says must generate .*, got 1"),
        ({"chats": "tg:1"}, TypeError, "chats must be .*, got 'tg:1'"),
        ({"chats": ["slack:C1"]}, InvalidMessage, "got 'slack'"),
        ({"check": 1}, TypeError, "check must be a function, got 1"),
        ({"check": lambda sandbox: False}, TypeError, "check must assert .*, got False"),
        ({"check": lambda sandbox: asyncio.sleep(0)}, TypeError, "check must be a plain function"),
        ({"reset": lambda: asyncio.sleep(0)}, TypeError, "reset must be a plain function"),
        ({"failures": ["busy"]}, TypeError, "failures must be"),
        ({"seed": "1"}, TypeError, "seed must be an integer, got '1'"),
        ({"max_examples": 0}, ValueError, "max_examples must be .*, got 0"),
        ({"max_exmples": 5}, TypeError, "got max_exmples"),
    ],
)
def test_invalid_argument_is_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        property_test(Shop().messages, **options)


def test_bot_without_a_handler_is_rejected():
    with pytest.raises(ValueError, match="bot must have a handler"):
        property_test(lambda messages: None)


def test_readme_bot_passes_with_any_text(write_bot):
    write_bot()
    texts = []

    property_test(
        load_bot("bot:messages"), check=lambda sandbox: texts.extend(sandbox.platform.texts()), max_examples=5
    )

    assert texts and all(text.startswith("You said:") for text in texts)
