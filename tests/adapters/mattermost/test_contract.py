"""The contract, kill and echo tests against the fake Mattermost server."""

import json
import re
from functools import partial

import pytest
from markdown_it import MarkdownIt

from sendledger.adapters.mattermost import Mattermost
from sendledger.testkit.contract import AdapterContract, Harness, Seen, prove
from tests.adapters.mattermost import fake_server as mattermost
from tests.adapters.mattermost.fake_server import CALLBACKS, COMMAND_TOKEN, SECRET, TOKEN
from tests.support.channels import EchoTests, KillTests
from tests.support.wait import wait_until
from tests.support.webhook_client import AdapterFactoryMixin

MARKDOWN_PARSER = MarkdownIt("gfm-like", {"linkify": False})


def strip_markdown(markdown):
    if markdown.replace(" ", "").isalnum():
        return markdown
    tokens = [token for block in MARKDOWN_PARSER.parse(markdown) for token in block.children or [block]]
    return "".join("\n" if token.block or "break" in token.type else token.content for token in tokens).strip()


class WebSocketHarness(AdapterFactoryMixin, Harness):
    server_class = mattermost.FakeMattermost
    callbacks = {}
    sample = Mattermost(TOKEN, "http://127.0.0.1")
    address, sender, secrets = mattermost.DIRECT, mattermost.USER_ID, (TOKEN,)
    native, crowd_ping, mention = {"props": {"card": "More"}}, "@channel @ALL @here", "@ledger"

    def get_adapter_factory(self):
        return partial(Mattermost, TOKEN, self.server.url, **self.callbacks)

    def create_peer_adapter(self, **options):
        peer = Mattermost(mattermost.PEER_TOKEN, self.server.url, **options)
        peer.receiver = None
        return peer

    async def create_chats(self, count):
        self.server.channels |= (chats := {self.server.generate_id(): "O" for _ in range(count)})
        return list(chats)

    async def expire_idempotency_keys(self):
        self.server.pending.clear()

    def seen(self, post):
        text, tag = strip_markdown(post["message"]), post["props"]["sendledger"].get("origin")
        return Seen(
            text,
            post["id"],
            file=next((self.server.files[id]["content"] for id in post["file_ids"]), None),
            buttons=[button["name"] for button in mattermost.list_buttons(post)],
            reply_to=post["root_id"] or None,
            thread=post["root_id"] or None,
            silent=post["id"] in self.server.silent,
            pings=bool(re.search(r"@(channel|all|here)\b", text, re.IGNORECASE)),
            native={"props": {"card": post["props"].get("card")}},
            album=[self.server.files[id]["content"] for id in post["file_ids"]],
            reactions=list(self.server.reactions[post["id"]].values()),
            mentioned_ids=[self.sender] if re.search(r"(?<!\w)@ada\b", text) else [],
            origin=tag and json.loads(tag)["code"],
        )

    async def refuse(self):
        self.server.fail_with_id(403, "api.context.permissions.app_error")

    async def throttle(self, seconds):
        self.server.fail(429, "limit exceeded", headers={"Retry-After": str(seconds)})

    async def say(self, text):
        await wait_until(lambda: self.server.sockets)
        await self.server.say(self.address, text)


class ButtonHarness(WebSocketHarness):
    callbacks, secrets = CALLBACKS, (TOKEN, SECRET, COMMAND_TOKEN)
    sample = Mattermost(TOKEN, "http://127.0.0.1", **CALLBACKS)

    async def press(self, message, label):
        return self.server.build_click_request(message.id, label)


class CommandHarness(ButtonHarness):
    async def say(self, text):
        return self.server.build_command_request(self.address, "/ask", text)


class TestWebsocket(WebSocketHarness, KillTests, AdapterContract):
    pass


class TestEchoes(WebSocketHarness, EchoTests):
    address = mattermost.CHANNEL_ID


@pytest.mark.parametrize(
    ("harness", "proof"),
    [(ButtonHarness, "buttons"), (ButtonHarness, "button_press"), (CommandHarness, "webhook_payloads")],
)
def test_webhook_contract(harness, proof):
    """This webhook carries no messages, so test_receiving.py tests forged requests."""
    prove(harness(), proof)
