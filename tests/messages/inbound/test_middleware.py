import pytest

from sendledger import Button, InvalidConfig
from tests.messages.inbound.bots import fail, ignore


async def test_middleware_wraps_handlers_of_each_kind_in_order(create_bot):
    bot, calls = create_bot(ignore), []

    async def handle(inbound):
        calls.append(inbound.kind)

    bot.on_command("go")(handle)
    bot.on_action(handle)
    for name in ("outer", "inner"):

        @bot.middleware
        async def trace(inbound, call_next, name=name):
            calls.append(name)
            await call_next(inbound)
            calls.append(f"/{name}")

    async with bot:
        await bot.send("qa:ann", "Menu", buttons=[[Button("Go", "go")]])
        [menu] = bot.platform.shown()
        bot.platform.say("ann", "/go")
        bot.platform.press(menu, "Go")
        bot.platform.say("ann", "hi")
        await bot.wait_until_finished(3)
    handled = (["command"], ["action"], [])
    assert calls == [call for kind in handled for call in ("outer", "inner", *kind, "/inner", "/outer")]


async def test_middleware_can_skip_the_handler_and_catch_its_error(create_bot):
    bot = create_bot(fail)

    @bot.middleware
    async def guard(inbound, call_next):
        try:
            await (inbound.reply("Denied") if inbound.sender.id == "eve" else call_next(inbound))
        except RuntimeError:
            await inbound.reply("Caught")

    async with bot:
        bot.platform.say("eve", "from eve")
        bot.platform.say("ann", "from ann")
        assert await bot.wait_for_outcomes(2) == ["handled", "handled"]
        with pytest.raises(InvalidConfig, match="before the engine starts"):
            bot.middleware(guard)
    assert (bot.received_texts, sorted(bot.platform.texts())) == (["from ann"], ["Caught", "Denied"])


def test_middleware_must_be_async(create_bot):
    with pytest.raises(InvalidConfig, match="must be an async function"):
        create_bot().middleware(lambda inbound, call_next: call_next(inbound))
