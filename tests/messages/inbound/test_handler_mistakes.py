import asyncio
from functools import wraps

import pytest

from sendledger import InvalidConfig, InvalidMessage
from tests.support.wait import wait_until

CALLS = {
    "ask": lambda inbound: inbound.ask("Refund?"),
    "ask_text": lambda inbound: inbound.ask_text("Why?"),
    "ask_choice": lambda inbound: inbound.ask_choice("Which?", ["a", "b"]),
    "run_step": lambda inbound: inbound.run_step("check", lambda: False, idempotent=True),
}


async def run_handler(create_bot, handler):
    bot = create_bot(handler)
    async with bot:
        bot.platform.say("ann", "hi")
        assert await bot.wait_for_outcomes(1) == ["handled"]
    return bot.platform.texts()


@pytest.mark.parametrize("name", CALLS)
async def test_condition_without_await_raises(create_bot, name):
    async def handle(inbound):
        try:
            if CALLS[name](inbound):
                await inbound.reply("Approved")
        except TypeError as error:
            await inbound.reply(str(error), plain=True)

    [text] = await run_handler(create_bot, handle)
    assert f"{name}() is used as a condition without await" in text


async def test_guarded_call_can_be_a_task_and_be_cancelled(create_bot):
    async def handle(inbound):
        question = asyncio.create_task(inbound.ask("Refund?"))
        await wait_until(inbound.replies)
        question.cancel()
        cancelled, result = await asyncio.gather(question, CALLS["run_step"](inbound), return_exceptions=True)
        await inbound.reply(f"{type(cancelled).__name__} {result}")

    assert (await run_handler(create_bot, handle))[-1] == "CancelledError False"


async def test_reply_with_text_that_is_not_awaited_raises(create_bot):
    async def get_text():
        return "hello"

    async def handle(inbound):
        try:
            await inbound.reply(get_text())
        except InvalidMessage as error:
            await inbound.reply(str(error), plain=True)

    assert (await run_handler(create_bot, handle))[-1].endswith("got str: await it, and pass the text")


def test_wrong_parameter_count_is_rejected_at_registration(create_bot):
    async def handle(update, context): ...

    async def wrap(inbound): ...

    with pytest.raises(InvalidConfig, match=r"must accept the arguments \(inbound\), got .*handle.*'context'"):
        create_bot().on_edit(handle)
    with pytest.raises(InvalidConfig, match=r"must accept the arguments \(inbound, call_next\)"):
        create_bot().middleware(wrap)


def test_decorator_may_supply_arguments_and_annotations_may_be_undefined(create_bot):
    async def handle(inbound: Undefined, database): ...  # noqa: F821

    @wraps(handle)
    async def supply_database(inbound):
        await handle(inbound, "database")

    assert create_bot().on_edit(supply_database) is supply_database
