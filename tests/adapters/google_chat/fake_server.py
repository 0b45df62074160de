"""A fake of Google's token, key and Chat services."""

import json
import re
from itertools import count
from secrets import token_hex

import jwt
from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.adapters.google_chat import GoogleChat
from tests.support.fake_server import ErrorResponse, FakeServer
from tests.support.issuer import Issuer

BOT, PEER = "bot@project.iam.gserviceaccount.com", "peer@project.iam.gserviceaccount.com"
USERS = {BOT: "users/1", PEER: "users/2"}
ADA = {"name": "users/7", "displayName": "Ada", "type": "HUMAN"}
MESSAGE_FIELDS = {"text", "markupSyntax", "thread", "cards", "cardsV2", "accessoryWidgets", "privateMessageViewer"}
SPACE, ENDPOINT, CHAT = "spaces/AAA", "https://bot.invalid/webhooks/bot", "chat@system.gserviceaccount.com"
MESSAGES = "/v1/spaces/{space}/messages"


def create_error(code, status):
    return ErrorResponse(code, {"error": {"code": code, "message": status.lower(), "status": status}})


class FakeGoogleChat(FakeServer):
    def __init__(self):
        super().__init__()
        self.tokens, self.messages, self.aliases, self.responses = {}, {}, {}, {}
        self.is_member = True
        self.ids, self.issuer = count(1), Issuer("platform")

    def routes(self):
        return [
            web.post("/token", self.token),
            web.get("/certs", self.get_jwks),
            web.get("/x509", self.get_certificates),
            web.get("/v1/spaces", self.list_spaces),
            web.get("/v1/spaces/{space}", self.get_space),
            web.get("/v1/media/{name:.+}", self.download_media),
            web.post(MESSAGES, self.post),
            web.get(MESSAGES + "/{id}", self.get),
            web.patch(MESSAGES + "/{id}", self.patch),
            web.delete(MESSAGES + "/{id}", self.delete),
        ]

    def adapter(self, email=BOT, **options):
        settings = {"audience": ENDPOINT, "token_url": f"{self.url}/token", "keys_url": f"{self.url}/certs"}
        return GoogleChat(email, Issuer("other").private_pem, self.url, **settings | options)

    def build_event(self, text="", space_type="SPACE", **fields):
        id = next(self.ids)
        message = {"name": f"{SPACE}/messages/{id}", "text": text, "sender": ADA, "createTime": "2026-03-01T10:00:00Z"}
        message |= {"thread": {"name": f"{SPACE}/threads/t{id}"}} | fields
        space = {"name": SPACE, "spaceType": space_type}
        return {
            "type": "MESSAGE",
            "eventTime": f"2026-03-01T10:00:00.{id}Z",
            "space": space,
            "user": ADA,
            "message": message,
        }

    def sign_request(self, event, **claims):
        claims = {"iss": "https://accounts.google.com", "aud": ENDPOINT, "email": CHAT, "email_verified": True} | claims
        return WebhookRequest("POST", self.issuer.headers(**claims), {}, json.dumps(event).encode())

    async def token(self, request):
        form = await request.post()
        claims = jwt.decode(
            form["assertion"], jwt.Key.load(Issuer("other").key.public_key(), "RS256"), audience=f"{self.url}/token"
        )
        actual = form["grant_type"], claims["scope"], claims["iss"] in USERS, claims["exp"] - claims["iat"] <= 3600
        if actual != ("urn:ietf:params:oauth:grant-type:jwt-bearer", "https://www.googleapis.com/auth/chat.bot", 1, 1):
            raise ErrorResponse(400, {"error": "invalid_grant"})
        self.tokens[token := f"granted-{token_hex(8)}"] = USERS[claims["iss"]]
        return web.json_response({"access_token": token, "expires_in": 3599})

    async def get_jwks(self, request):
        return web.json_response({"keys": [self.issuer.jwk]})

    async def get_certificates(self, request):
        return web.json_response({self.issuer.name: self.issuer.certificate()})

    async def list_spaces(self, request):
        self._authenticate(request)
        return web.json_response({"spaces": [{"name": SPACE}]})

    async def get_space(self, request):
        self._authenticate(request)
        return web.json_response({"name": SPACE})

    async def download_media(self, request):
        self._authenticate(request)
        return web.Response(text=f"{request.query['alt']} of {request.match_info['name']}")

    async def post(self, request):
        user, body, query = self._authenticate(request), await self._read_body(request), request.query
        if not re.fullmatch(r"client-[a-z0-9-]{1,56}", alias := query["messageId"]):
            raise create_error(400, "INVALID_ARGUMENT")
        if query["requestId"] not in self.responses:
            if alias in self.aliases:
                raise create_error(409, "ALREADY_EXISTS")
            id, is_reply = next(self.ids), "messageReplyOption" in query and "thread" in body
            name, thread = f"{SPACE}/messages/{id}", body["thread"] if is_reply else {"name": f"{SPACE}/threads/t{id}"}
            added = {"name": name, "thread": thread, "threadReply": is_reply, "sender": {"name": user, "type": "BOT"}}
            self.aliases[alias] = name
            self.messages[name] = self.responses[query["requestId"]] = body | added
        return web.json_response(self.responses[query["requestId"]])

    async def get(self, request):
        return web.json_response(self._get_message(request))

    async def patch(self, request):
        message, body = self._get_message(request), await self._read_body(request)
        for field in request.query["updateMask"].split(","):
            message[field] = body.get(field, {"text": "", "cards": [], "cardsV2": [], "accessoryWidgets": []}[field])
        return web.json_response(message)

    async def delete(self, request):
        del self.messages[self._get_message(request)["name"]]
        return web.json_response({})

    def _authenticate(self, request):
        if not (user := self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
            raise create_error(401, "UNAUTHENTICATED")
        if request.match_info.get("space", "AAA") != "AAA":
            raise create_error(404, "NOT_FOUND")
        if "space" in request.match_info and not self.is_member:
            raise create_error(403, "PERMISSION_DENIED")
        return user

    def _get_message(self, request):
        self._authenticate(request)
        id = request.match_info["id"]
        if not (message := self.messages.get(self.aliases.get(id, f"{SPACE}/messages/{id}"))):
            raise create_error(403, "PERMISSION_DENIED")  # "... or the resource doesn't exist."
        return message

    async def _read_body(self, request):
        body = self.record_fields(request, await request.json())
        has_known_fields = body.keys() <= MESSAGE_FIELDS
        if not has_known_fields or len(await request.read()) > 32_000 or not (body.get("text") or body.get("cardsV2")):
            raise create_error(400, "INVALID_ARGUMENT")
        return body
