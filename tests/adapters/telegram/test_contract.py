"""Runs the contract suite on Telegram's fake server: polling in a private chat, and a webhook in a group."""

import json
from contextlib import asynccontextmanager

from sendledger.adapters import WebhookRequest
from sendledger.adapters.telegram import Telegram
from sendledger.testkit.contract import AdapterContract, Seen
from tests.support.telegram_server import TOKEN, TelegramServer

SECRET = "only-telegram-knows"
MENTION_URL = "tg://user?id="


class TestPolling(AdapterContract):
    sample = Telegram(TOKEN)
    address, sender = "7", "7"
    secrets = (TOKEN,)
    native = {"reply_markup": {"inline_keyboard": [[{"text": "Copy", "copy_text": {"text": "42"}}]]}}

    @asynccontextmanager
    async def platform(self):
        async with TelegramServer() as self.server:
            yield

    def adapter(self, **options):
        return Telegram(TOKEN, self.server.url, **options)

    async def shown(self):
        chat = self.server.chats.get(self.address)
        posted = [*self.server.messages(self.address), *chat.ephemeral_messages.values()]
        posted.sort(key=lambda message: message.get("ephemeral_message_id", message["message_id"]))
        return [*map(self.convert_message, posted), *map(Seen, chat.drafts.values())]

    async def list_toasts(self):
        return self.server.updates.toasts

    async def list_commands(self):
        return {item["command"]: item["description"] for item in self.server.chats.commands}

    def read_file(self, message):
        media = message.get("photo", [None])[0] or message.get("voice") or message.get("document")
        return media and self.server.chats.files[media["file_id"]].content

    def convert_message(self, message):
        text = message.get("text", message.get("caption", ""))
        album_id, urls = message.get("media_group_id"), [item.get("url", "") for item in message.get("entities", ())]
        album = [item for item in self.server.messages(self.address) if item.get("media_group_id", "") == album_id]
        poll, parent = message.get("poll"), message.get("reply_to_message")
        silent_texts = [item["text"] for item in self.server.calls("sendMessage") if item.get("disable_notification")]
        return Seen(
            text,
            str(message["message_id"]),
            file=self.read_file(message),
            album=list(map(self.read_file, album)),
            reactions=self.server.chats.get(self.address).reactions.get(message["message_id"], ()),
            mentioned_ids=[url.removeprefix(MENTION_URL) for url in urls if url.startswith(MENTION_URL)],
            visible_to=str(message["receiver_user"]["id"]) if "receiver_user" in message else None,
            voice="voice" in message,
            buttons=[button["text"] for button in list_buttons(message)],
            poll=[poll["question"], *(item["text"] for item in poll["options"])] if poll else (),
            reply_to=parent and str(parent["message_id"]),
            thread=str(message["message_thread_id"]) if "message_thread_id" in message else None,
            quote=message.get("quote", {}).get("text"),
            silent=text in silent_texts,
            native=message,
        )

    async def refuse(self):
        self.server.fail(403, "Forbidden: bot was kicked from the chat")

    async def throttle(self, seconds):
        self.server.fail(429, retry_after=seconds)

    async def lose_answer(self):
        self.server.fail(drop=True, posted=True)

    @asynccontextmanager
    async def unreachable(self):
        await self.server.__aexit__()
        try:
            yield
        finally:
            await self.server.__aenter__()

    async def publish(self, name, content):
        self.server.chats.web[url := f"https://files.invalid/{name}"] = content
        return url

    async def open_thread(self):
        return "5"

    async def say(self, text):
        return self.build_webhook(self.server.say(self.address, text, user=int(self.sender)))

    async def press(self, message, label):
        data = next(item["callback_data"] for item in list_buttons(message.native) if item["text"] == label)
        return self.build_webhook(self.server.press(self.address, int(message.id), data, user=int(self.sender)))

    async def echo(self, message):
        return self.build_webhook(self.server.inject({"message": message.native}))

    def build_webhook(self, update):
        return None


class TestWebhook(TestPolling):
    sample = Telegram(TOKEN, webhook_secret=SECRET)
    secrets, signs_body = (TOKEN, SECRET), False
    address, receiving_only = "-1001", True

    def adapter(self, **options):
        return super().adapter(webhook_secret=SECRET, **options)

    def build_webhook(self, update):
        headers = {"content-type": "application/json", "x-telegram-bot-api-secret-token": SECRET}
        return WebhookRequest("POST", headers, {}, json.dumps(update).encode())


def list_buttons(message):
    return [button for row in message.get("reply_markup", {}).get("inline_keyboard", ()) for button in row]
