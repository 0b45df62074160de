"""The contract, kill and echo tests against the fake Slack server."""

import json
import re
from functools import partial

from sendledger.adapters.slack import Slack
from sendledger.testkit.contract import AdapterContract, Harness, Seen
from tests.adapters.slack import fake_server as slack
from tests.adapters.slack.fake_server import APP_TOKEN, SECRET, TOKEN
from tests.support.channels import EchoTests, KillTests
from tests.support.wait import wait_until
from tests.support.webhook_client import AdapterFactoryMixin


class SocketModeHarness(AdapterFactoryMixin, Harness):
    server_class = slack.FakeSlack
    transport_options = {"app_token": APP_TOKEN}
    sample = Slack(TOKEN, **transport_options)
    address, sender, secrets = slack.DIRECT, slack.USER_ID, (TOKEN, APP_TOKEN)
    native, crowd_ping, mention = {"blocks": [{"type": "divider"}]}, "<!channel> @here", "<@UBOT>"

    def get_adapter_factory(self):
        return partial(Slack, TOKEN, self.server.url, **self.transport_options)

    def create_peer_adapter(self, **options):
        return Slack(slack.PEER_TOKEN, self.server.url, **options)

    async def create_chats(self, count):
        self.server.chats |= (chats := {f"C{number}": {} for number in range(count)})
        return list(chats)

    def seen(self, message):
        tag = message.get("metadata", {}).get("event_payload", {}).get("origin")
        return Seen(
            slack.strip_mrkdwn(message["text"]),
            message["ts"],
            file=next((self.server.files[file["id"]]["content"] for file in message.get("files", ())), None),
            buttons=[button["text"]["text"] for button in slack.list_buttons(message)],
            reply_to=message.get("thread_ts"),
            thread=message.get("thread_ts"),
            pings="<!" in message["text"],
            native=message,
            origin=tag and json.loads(tag)["code"],
            progress=message.get("progress"),
            album=[self.server.files[file["id"]]["content"] for file in message.get("files", ())],
            reactions=[slack.EMOJI[name] for name in message.get("reaction_names", ())],
            mentioned_ids=re.findall(r"<@(\w+)>", message["text"]),
            visible_to=message.get("visible_to"),
        )

    async def refuse(self):
        self.server.fail_with_code("not_in_channel")

    async def throttle(self, seconds):
        self.server.fail(429, {"ok": False, "error": "ratelimited"}, headers={"Retry-After": str(seconds)})

    async def say(self, text):
        await wait_until(lambda: self.server.sockets)
        await self.server.say(self.address, text)

    async def press(self, message, label):
        await self.server.press(self.address, message.id, label)


class EventsApiHarness(SocketModeHarness):
    transport_options = {"signing_secret": SECRET}
    sample, secrets = Slack(TOKEN, **transport_options), (TOKEN, SECRET)

    async def say(self, text):
        return slack.sign_request(await self.server.say(self.address, text))

    async def press(self, message, label):
        return slack.sign_request(await self.server.press(self.address, message.id, label))

    async def echo(self, message):
        return await self.build_peer_webhook(message.id)

    async def build_peer_webhook(self, message_id):
        return slack.sign_request(self.server.build_event(self.address, self.server.chats[self.address][message_id]))


class TestSocketMode(SocketModeHarness, KillTests, AdapterContract):
    pass


class TestEventsApi(EventsApiHarness, AdapterContract):
    receiving_only = True


class TestEchoes(SocketModeHarness, EchoTests):
    address = slack.CHANNEL_ID
