"""The contract tests against the fake Google Chat server."""

import re
from contextlib import asynccontextmanager

import pytest

from sendledger.adapters.google_chat import GoogleChat
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.google_chat.fake_server import ADA, BOT, ENDPOINT, PEER, SPACE, USERS, FakeGoogleChat
from tests.support.channels import EchoTests
from tests.support.issuer import Issuer, read_markdown
from tests.support.webhook_client import PUBLIC_URL, FakeServerMixin


class TestGoogleChat(EchoTests, FakeServerMixin, AdapterContract):
    sample = GoogleChat(BOT, Issuer("other").private_pem, audience=ENDPOINT)
    address, sender, signs_body = SPACE, ADA["name"], False
    secrets = (Issuer("other").private_pem,)
    native = {"cardsV2": [{"cardId": "hi", "card": {"header": {"title": "Hi"}}}]}
    crowd_ping, mention, fuzz_examples = "<users/all>", "@Bot", 20

    @pytest.fixture
    def database_url(self, sqlite_url):
        return sqlite_url

    @asynccontextmanager
    async def platform(self):
        async with FakeGoogleChat() as self.server:
            yield
        self.secrets += tuple(self.server.tokens)

    def adapter(self, **options):
        return self.server.adapter(**{"public_url": PUBLIC_URL} | options)

    def create_peer_adapter(self, **options):
        return self.server.adapter(PEER, audience=None, keys_url=None, **options)

    async def shown(self):
        return [await self.to_seen(message) for message in list(self.server.messages.values())]

    async def to_seen(self, message):
        files = [await self.fetch(widget["image"]["imageUrl"]) for widget in list_widgets(message) if "image" in widget]
        return Seen(
            read_markdown(message["text"]),
            message["name"],
            file=next(iter(files), None),
            album=files if len(files) > 1 else (),
            mentioned_ids=re.findall(r'(?<!\\)<chat-user data-user="(users/\d+)"></chat-user>', message["text"]),
            visible_to=message.get("privateMessageViewer", {}).get("name"),
            buttons=[button["text"] for button in list_buttons(message)],
            thread=message["thread"]["name"].rpartition("/")[2],
            pings=bool(re.search(r'<users/all>|<chat-user data-user="users/all">', message["text"])),
            native=message,
        )

    async def refuse(self):
        self.server.fail(403, {"error": {"status": "PERMISSION_DENIED"}})

    async def open_thread(self):
        return "t0"

    async def say(self, text):
        return self.server.sign_request(self.server.build_event(text))

    async def press(self, message, label):
        action = next(button["onClick"]["action"] for button in list_buttons(message.native) if button["text"] == label)
        common = {"parameters": {parameter["key"]: parameter["value"] for parameter in action["parameters"]}}
        return self.server.sign_request(
            self.server.build_event(**message.native) | {"type": "CARD_CLICKED", "common": common}
        )

    async def echo(self, message):
        return await self.build_peer_webhook(message.id)

    async def build_peer_webhook(self, message_id):
        message = self.server.messages[message_id]
        annotations = [{"userMention": {"user": {"name": USERS[BOT], "type": "BOT"}}}] * (
            self.mention in message["text"]
        )
        return self.server.sign_request(self.server.build_event(**message, annotations=annotations))


def list_widgets(message):
    sections = [section for card in message.get("cardsV2", ()) for section in card["card"].get("sections", ())]
    return [widget for section in sections for widget in section["widgets"]]


def list_buttons(message):
    return [button for widget in list_widgets(message) for button in widget.get("buttonList", {}).get("buttons", ())]
