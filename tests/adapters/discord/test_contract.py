"""The contract, kill and echo tests against the fake Discord server."""

from functools import partial

from sendledger.adapters.discord import Discord
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.discord.fake_server import (
    ADA,
    BOT,
    CHANNEL_ID,
    PEER_TOKEN,
    THREAD,
    TOKEN,
    FakeDiscord,
    list_buttons,
    strip_markup,
)
from tests.support.channels import EchoTests, KillTests
from tests.support.wait import wait_until
from tests.support.webhook_client import AdapterFactoryMixin


class TestDiscord(AdapterFactoryMixin, KillTests, EchoTests, AdapterContract):
    server_class = FakeDiscord
    sample = Discord(TOKEN)
    address, sender, mention = CHANNEL_ID, ADA["id"], f"<@{BOT['id']}>"
    secrets = (TOKEN,)
    native = {"embeds": [{"title": "Order 42"}]}
    crowd_ping = "@everyone"
    fuzz_examples = AdapterContract.fuzz_examples

    def get_adapter_factory(self):
        return partial(Discord, TOKEN, self.server.url)

    def create_peer_adapter(self, **options):
        return Discord(PEER_TOKEN, self.server.url, **options)

    async def shown(self):
        channels = self.server.channels
        channel_ids = [id for id, channel in channels.items() if self.address in (id, channel.get("parent_id"))]
        posts = [message for id in channel_ids for message in self.server.list_bot_messages(id)]
        # Without an interaction, an ephemeral message goes to the direct chat.
        if (direct_id := f"55{self.sender}") in channels:
            posts += [message | {"visible_to": self.sender} for message in self.server.list_bot_messages(direct_id)]
        return [self.seen(message) for message in sorted(posts, key=lambda message: int(message["id"]))]

    def seen(self, message):
        return Seen(
            strip_markup(message["content"]),
            message["id"],
            file=next((self.server.files[file["id"]] for file in message["attachments"]), None),
            buttons=[button["label"] for button in list_buttons(message)],
            reply_to=message.get("message_reference", {}).get("message_id"),
            thread=None if message["channel_id"] == self.address else message["channel_id"],
            silent=message.get("flags") == 4096,
            pings=message["mention_everyone"],
            native=message,
            album=[self.server.files[file["id"]] for file in message["attachments"]],
            reactions=message.get("own_reactions", ()),
            mentioned_ids=message.get("notified_ids", ()),
            visible_to=message.get("visible_to"),
        )

    async def list_commands(self):
        return {name: command["description"] for name, command in self.server.commands.items()}

    async def refuse(self):
        self.server.fail(403, {"code": 50013, "message": "Missing Permissions"})

    async def throttle(self, seconds):
        self.server.fail(429, {"message": "You are being rate limited.", "retry_after": seconds, "global": False})

    async def open_thread(self):
        return self.server.open_channel(type=THREAD, parent_id=self.address)

    async def create_chats(self, count):
        return [self.server.open_channel() for _ in range(count)]

    async def expire_idempotency_keys(self):
        self.server.nonces.clear()

    async def say(self, text):
        await wait_until(lambda: self.server.gateway.is_connected(BOT))
        self.last_message = self.server.say(text)

    async def redeliver(self):
        self.server.dispatch("MESSAGE_CREATE", self.last_message)

    async def press(self, message, label):
        value = next(button["custom_id"] for button in list_buttons(message.native) if button["label"] == label)
        self.server.interact(3, {"component_type": 2, "custom_id": value}, message=message.native)
