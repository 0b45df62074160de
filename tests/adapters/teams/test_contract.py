"""The contract tests against the fake Teams server, in a personal chat and in a channel."""

from base64 import b64decode
from contextlib import asynccontextmanager

from sendledger.adapters.teams import Teams
from sendledger.testkit.contract import AdapterContract, Seen, prove
from tests.adapters.teams.fake_server import ADA, APP, BOT, CHANNEL, GROUP, PASSWORD, PERSONAL, FakeTeams
from tests.support.issuer import read_markdown
from tests.support.webhook_client import FakeServerMixin


class TestTeams(FakeServerMixin, AdapterContract):
    sample = Teams(APP, PASSWORD)
    address, sender, secrets, signs_body = PERSONAL, ADA, (PASSWORD,), False
    native = {"attachments": [{"contentType": "application/vnd.microsoft.card.hero", "content": {"title": "Hi"}}]}
    fuzz_examples = 20

    @asynccontextmanager
    async def platform(self):
        async with FakeTeams() as self.server:
            yield
        self.secrets += tuple(self.server.tokens)

    def test_contract(self, proof):
        self.address = CHANNEL if proof == "thread" else GROUP if "ephemeral" in proof else PERSONAL
        prove(self, proof)

    def adapter(self, **options):
        return self.server.adapter(**options)

    async def shown(self):
        return [to_seen(id, activity, self.server.reactions[id]) for id, activity in self.server.messages.items()]

    async def refuse(self):
        self.server.fail(403, {"error": {"code": "BotNotInConversationRoster"}})

    async def throttle(self, seconds):
        self.server.fail(429, {"error": {"code": "Throttled"}}, headers={"Retry-After": str(seconds)})

    async def say(self, text):
        return self.server.sign_request(self.server.build_activity(text, self.address))

    async def press(self, message, label):
        data = next(action["data"] for action in list_actions(message.native) if action["title"] == label)
        return self.server.sign_request(self.server.build_activity(None, value=data, replyToId=message.id))

    async def echo(self, message):
        return self.server.sign_request(self.server.build_activity(message.text, author=BOT, id=message.id))


def list_blocks(activity):
    return [
        block
        for attachment in activity.get("attachments", ())
        for block in attachment.get("content", {}).get("body", ())
    ]


def list_actions(activity):
    return [action for block in list_blocks(activity) for action in block.get("actions", ())]


def to_seen(id, activity, reactions):
    if activity.get("channelData", {}).get("streamType") == "informative":
        return Seen("", id, progress=activity["text"])
    url = activity.get("attachments", [{}])[0].get("contentUrl")
    runs = [run["text"] for block in list_blocks(activity) for run in block.get("inlines", ())]
    quoted = [entity["quotedReply"]["messageId"] for entity in activity.get("entities", ()) if "quotedReply" in entity]
    return Seen(
        read_markdown(activity.get("text", "")) + "".join(runs),
        id,
        file=b64decode(url.partition(",")[2]) if url and url.startswith("data:") else url,
        buttons=[action["title"] for action in list_actions(activity)],
        reply_to=next(iter(quoted), None),
        thread=activity["conversation"]["id"].partition(";messageid=")[2] or None,
        native=activity,
        reactions=sorted(reactions),
        mentioned_ids=[
            entity["mentioned"]["id"]
            for entity in activity.get("entities", ())
            if entity["type"] == "mention" and entity["text"] in activity["text"]
        ],
        visible_to=activity.get("recipient", {}).get("id"),
    )
