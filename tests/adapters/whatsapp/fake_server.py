"""A fake WhatsApp Cloud API, and its contract harness."""

import hmac
import json
import re
import time
from dataclasses import replace

from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.adapters.whatsapp import WhatsApp
from sendledger.testkit.contract import Seen
from tests.support.fake_server import ErrorResponse, FakeServer
from tests.support.webhook_client import FakeServerMixin

TOKEN, APP_SECRET, VERIFY_TOKEN = "EAAonlyMetaKnows", "the-app-secret", "the-verify-token"
NUMBER_ID, BOT_PHONE, PHONE = "1055", "15550001111", "15557654321"
TEMPLATE = {"type": "template", "template": {"name": "shipped", "language": {"code": "en_US"}}}
STYLED = re.compile(r"(?<!\S)([*_~`])(\S|\S.*?\S)\1(?!\w)")
MAX_UPLOAD_BYTES = {
    **dict.fromkeys(("image/jpeg", "image/png"), 5 << 20),
    **dict.fromkeys(("audio/aac", "audio/amr", "audio/mpeg", "audio/mp4", "audio/ogg", "video/mp4"), 16 << 20),
    **dict.fromkeys(("text/plain", "application/pdf"), 100 << 20),
}


def create_error(code):
    return {"error": {"message": "refused", "type": "OAuthException", "code": code, "fbtrace_id": "A"}}


def require(condition, code=100):
    if not condition:
        raise ErrorResponse(400, create_error(code))


def list_choices(interactive):
    """Check the limits of an interactive message, and return the id and the title of each of its buttons."""
    action = interactive["action"]
    if interactive["type"] == "cta_url":
        choices, max_count, max_length = [(action["parameters"]["url"], action["parameters"]["display_text"])], 1, 20
    elif interactive["type"] == "button":
        replies = [button["reply"] for button in action["buttons"]]
        choices, max_count, max_length = [(reply["id"], reply["title"]) for reply in replies], 3, 20
        require(len({title for _, title in choices}) == len(choices), 131009)
    else:
        rows = [row for section in action["sections"] for row in section["rows"]]
        choices, max_count, max_length = [(row["id"], row["title"]) for row in rows], 10, 24
        require(all(len(row.get("description", "")) <= 72 for row in rows), 131009)
    require(0 < len(dict(choices)) == len(choices) <= max_count, 131009)
    require(all(len(id) <= 200 and 0 < len(title) <= max_length for id, title in choices), 131009)
    return choices


class FakeCloudApi(FakeServer):
    def __init__(self, **options):
        super().__init__(**options)
        self.posted, self.files, self.inbound_count = [], {}, 0
        self.is_window_open, self.media_host = True, None

    def routes(self):
        return [
            web.post(f"/v23.0/{NUMBER_ID}/messages", self.post),
            web.post(f"/v23.0/{NUMBER_ID}/media", self.upload),
            web.get("/v23.0/{id}", self.get_node),
            web.get("/attachments/{id}", self.download_file),
        ]

    def authorize(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise ErrorResponse(401, create_error(190))

    async def get_node(self, request):
        self.authorize(request)
        if (id := request.match_info["id"]) == NUMBER_ID:
            return web.json_response({"display_phone_number": "+1 555-000-1111", "verified_name": "Shop", "id": id})
        require(id in self.files)
        return web.json_response({"url": f"{self.media_host or self.url}/attachments/{id}"})

    async def download_file(self, request):
        self.authorize(request)
        return web.Response(body=self.files[request.match_info["id"]])

    async def upload(self, request):
        self.authorize(request)
        form = await request.post()
        require(form.get("messaging_product") == "whatsapp" and form["type"] == form["file"].content_type)
        with form["file"].file as file:
            content = file.read()
        require(len(content) <= MAX_UPLOAD_BYTES.get(form["type"], -1))
        self.files[id := str(9000 + len(self.files))] = content
        return web.json_response({"id": id})

    async def post(self, request):
        self.authorize(request)
        fields = self.record_fields(request, await request.json())
        kind, is_group = fields["type"], fields["recipient_type"] == "group"
        content = fields[kind]
        require(fields["messaging_product"] == "whatsapp" and len(fields.get("biz_opaque_callback_data", "")) <= 512)
        require(is_group or re.fullmatch(r"\+?\d+", fields.get("to", "")) or "." in fields.get("recipient", ""), 131009)
        require(self.is_window_open or kind == "template", 131047)
        if kind == "reaction":
            return self.set_reaction(content["message_id"], content["emoji"])
        text, choices = content.get("body", content.get("caption", "")), []
        if kind == "interactive":
            require(not is_group and text["text"])
            text, choices = text["text"], list_choices(content)
        limit = {"text": 4096, "audio": 0}.get(kind, 1024)
        require(len(text.encode("utf-16-le")) <= 2 * limit and (text or kind != "text"))
        require(kind != "template" or content == TEMPLATE["template"], 132001)
        require("id" not in content or content["id"] in self.files, 131053)
        seen = Seen(
            STYLED.sub(r"\2", text),
            f"wamid.{len(self.posted)}",
            file=self.files.get(content.get("id")) or content.get("link"),
            voice=content.get("voice", False),
            reply_to=fields.get("context", {}).get("message_id"),
            buttons=[title for _, title in choices],
            native=fields,
        )
        self.posted.append(seen)
        return web.json_response({"messaging_product": "whatsapp", "messages": [{"id": seen.id}]})

    def set_reaction(self, message_id, emoji):
        """An account has one reaction on a message, and an empty `emoji` removes it."""
        reactions = [emoji] if emoji else []
        self.posted[:] = [replace(seen, reactions=reactions) if seen.id == message_id else seen for seen in self.posted]
        return web.json_response({"messaging_product": "whatsapp", "messages": [{"id": "wamid.reaction"}]})


def sign_notification(number_id=NUMBER_ID, **lists):
    metadata = {"display_phone_number": BOT_PHONE, "phone_number_id": number_id}
    change = {"field": "messages", "value": {"messaging_product": "whatsapp", "metadata": metadata, **lists}}
    body = json.dumps({"object": "whatsapp_business_account", "entry": [{"id": "1", "changes": [change]}]}).encode()
    signature = "sha256=" + hmac.new(APP_SECRET.encode(), body, "sha256").hexdigest()
    return WebhookRequest("POST", {"x-hub-signature-256": signature}, {}, body)


def build_status_webhook(seen, name, **extra_fields):
    key = seen.native["biz_opaque_callback_data"]
    fields = {"id": seen.id, "status": name, "timestamp": "1750000000", "recipient_id": PHONE}
    return sign_notification(statuses=[fields | {"biz_opaque_callback_data": key} | extra_fields])


def build_message_webhook(id="wamid.in", contact=None, number_id=NUMBER_ID, **fields):
    contact = contact or {"wa_id": PHONE, "user_id": "US.77", "profile": {"name": "Ada"}}
    author = {"from_user_id": contact["user_id"]} | ({"from": contact["wa_id"]} if "wa_id" in contact else {})
    message = {"id": id, "timestamp": str(int(time.time())), "type": "text", **author, **fields}
    return sign_notification(number_id, contacts=[contact], messages=[message])


class WhatsAppHarness(FakeServerMixin):
    server_class = FakeCloudApi
    sample = WhatsApp(TOKEN, NUMBER_ID, "http://127.0.0.1", app_secret=APP_SECRET, verify_token=VERIFY_TOKEN)
    address = sender = PHONE
    secrets, native = (TOKEN, APP_SECRET, VERIFY_TOKEN), TEMPLATE

    def adapter(self, **options):
        webhook_options = {"app_secret": APP_SECRET, "verify_token": VERIFY_TOKEN, "media_url": self.server.url}
        return WhatsApp(TOKEN, NUMBER_ID, self.server.url, **webhook_options, **options)

    async def refuse(self):
        self.server.fail(400, create_error(131047))

    async def say(self, text):
        self.server.inbound_count += 1
        return build_message_webhook(f"wamid.in{self.server.inbound_count}", text={"body": text})

    async def press(self, message, label):
        interactive = message.native["interactive"]
        id, kind = next(id for id, title in list_choices(interactive) if title == label), f"{interactive['type']}_reply"
        self.server.inbound_count += 1
        reply = {"type": kind, kind: {"id": id, "title": label}}
        fields = {"type": "interactive", "interactive": reply, "context": {"id": message.id}}
        return build_message_webhook(f"wamid.in{self.server.inbound_count}", **fields)

    async def echo(self, message):
        return build_status_webhook(message, "sent")

    async def report_delivery(self, message):
        return build_status_webhook(message, "delivered")
