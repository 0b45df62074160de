"""Runs the contract suite on the QA channel, with several sets of capabilities."""

from contextlib import asynccontextmanager

import msgspec

from sendledger import Failure
from sendledger.adapters import Capabilities, WebhookRequest
from sendledger.adapters.qa import QA, QAPlatform
from sendledger.testkit.contract import AdapterContract, Seen
from tests.support.engines import create_rejection

SECRET = "only-the-platform-knows"
TEXT_ONLY = msgspec.structs.asdict(Capabilities(text_limit=200))


class QAHarness(AdapterContract):
    build, settings = QA, {}
    address, sender = "#room", "ada"
    native = {"card": {"title": "Hello"}}

    @property
    def sample(self):
        return self.build(**self.settings)

    @asynccontextmanager
    async def platform(self):
        self.qa = QAPlatform()
        yield

    def adapter(self, **options):
        self.last_adapter = self.build(platform=self.qa, **self.settings | options)
        return self.last_adapter

    async def shown(self):
        return [self.convert_message(item) for item in self.qa.shown(self.address)]

    def convert_message(self, message):
        statuses = self.last_adapter.stream.statuses if self.last_adapter.stream else []
        return Seen(
            message.text,
            message.id,
            file=message.data or message.file,
            voice=message.kind == "voice",
            buttons=[button.label for row in message.buttons for button in row],
            poll=(message.poll.question, *message.poll.options) if message.poll else (),
            reply_to=message.reply_to,
            thread=message.thread,
            quote=message.quote,
            silent=message.silent,
            native=message.native,
            origin=message.origin and message.origin.code,
            progress=statuses[-1] if statuses else None,
            reactions=self.qa.list_reactions(message),
            album=[item.data or item.file for item in self.qa.list_album(message)],
            visible_to=message.visible_to,
        )

    async def list_toasts(self):
        return self.qa.list_toasts()

    async def list_commands(self):
        return self.qa.list_commands()

    async def refuse(self):
        self.qa.fail(create_rejection("permission"))

    async def throttle(self, seconds):
        self.qa.fail(create_rejection("rate_limit", retry_after=seconds))

    async def lose_answer(self):
        self.qa.lose_answer()

    @asynccontextmanager
    async def unreachable(self):
        self.qa.fail(Failure("transient", "no route", not_posted=True, outage=True), times=float("inf"))
        yield
        self.qa.clear_faults()

    async def publish(self, name, content):
        return f"https://files.invalid/{name}"

    async def open_thread(self):
        return "plans"

    async def say(self, text):
        self.last_update = self.qa.say(self.address, text, sender=self.sender)
        return self.build_webhook(self.last_update)

    async def redeliver(self):
        self.qa.redeliver(self.last_update)

    async def press(self, message, label):
        posted = next(item for item in self.qa.shown() if item.id == message.id)
        return self.build_webhook(self.qa.press(posted, label, sender=self.sender))

    def build_webhook(self, update):
        if secret := self.settings.get("webhook_secret"):
            return WebhookRequest("POST", {"x-qa-secret": secret}, {}, msgspec.json.encode(update))
        return None


class TestAllCapabilities(QAHarness):
    settings = {"native_stream": True, "progress": True, "idempotency_window": 300, "echo": "own"}


class TestTextOnly(QAHarness):
    settings = TEXT_ONLY | {"chunking": False, "receipt_ids": False, "text_unit": "utf8"}


class TestIdempotentWithWebhook(QAHarness):
    settings = TEXT_ONLY | {
        "idempotency_window": float("inf"),
        "text_unit": "utf16",
        "prepares": True,
        "webhook_secret": SECRET,
    }
    secrets, signs_body = (SECRET,), False

    async def echo(self, message):
        return self.build_webhook(self.qa.say(self.address, message.text, sender="bot", bot=True))
