import pytest

from sendledger import Body, Incoming, InvalidMessage, Sender, Target
from tests.messages.inbound.bots import Bot


async def test_sender_of_an_anonymous_event_is_its_chat(sqlite_url):
    senders = []

    async def handle(inbound):
        senders.append((inbound.sender, inbound.event.sender, inbound.message.sender))
        with pytest.raises(InvalidMessage, match="requires an event that has a sender"):
            await inbound.reply("secret", ephemeral=True)
        with pytest.raises(InvalidMessage, match="has no sender"):
            await inbound.ask("Delete everything?")

    async with Bot(sqlite_url, handle, handler_attempts=1) as bot:
        await bot.receive("qa", Incoming("1", "message", Target("group", "#news", label="News"), body=Body("post")))
        assert await bot.wait_for_outcomes(1) == ["handled"]
    assert senders == [(Sender("#news", "News"), None, None)]


async def test_id_of_the_chat_does_not_pass_allow_users(sqlite_url):
    async with Bot(sqlite_url, allow_users=["#news"]) as bot:
        await bot.receive("qa", Incoming("1", "message", Target("group", "#news"), body=Body("post")))
        assert await bot.wait_for_outcomes(1) == ["not_allowed"]
