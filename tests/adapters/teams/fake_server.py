"""A fake of Microsoft's login, key and Bot Connector services."""

import json
from collections import defaultdict
from itertools import count
from secrets import token_hex

from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.adapters.teams import Teams
from tests.support.fake_server import ErrorResponse, FakeServer
from tests.support.issuer import Issuer

APP, PASSWORD = "0a1b2c3d-app", "only~entra-knows"
BOT, ADA = f"28:{APP}", "29:ada"
PERSONAL, GROUP, CHANNEL = "a:1ada", "19:crew@thread.v2", "19:news@thread.tacv2"
KINDS = {PERSONAL: "personal", GROUP: "groupChat", CHANNEL: "channel"}
REACTIONS = {"like": "👍", "heart": "❤️", "1f440_eyes": "👀", "2705_whiteheavycheckmark": "✅", "fire": "🔥"}
ACTIVITIES = "/{region}/v3/conversations/{conversation}/activities"


def create_error(status, code, message=""):
    return ErrorResponse(status, {"error": {"code": code, "message": message}})


def create_stream_error(message):
    return create_error(403, "ContentStreamNotAllowed", message)


class FakeTeams(FakeServer):
    def __init__(self):
        super().__init__()
        self.tokens, self.messages, self.streams = set(), {}, {}
        self.ids, self.issuer, self.endorsements = count(1000), Issuer("platform"), ["msteams", "webchat"]
        self.stream_error, self.reactions = None, defaultdict(set)

    def routes(self):
        return [
            web.post("/botframework.com/oauth2/v2.0/token", self.token),
            web.get("/keys", self.keys),
            web.post(ACTIVITIES, self.post),
            web.put(ACTIVITIES + "/{id}", self.put),
            web.delete(ACTIVITIES + "/{id}", self.delete),
            web.put(ACTIVITIES + "/{id}/reactions/{reaction}", self.add_reaction),
            web.delete(ACTIVITIES + "/{id}/reactions/{reaction}", self.remove_reaction),
            web.get("/{region}/v3/conversations/{conversation}/members/{id}", self.get_member),
            web.get("/emea/v3/attachments/1", self.download_image),
            web.get("/shared", self.download_file),
        ]

    def adapter(self, password=PASSWORD, **options):
        urls = {"api_url": f"{self.url}/teams", "login_url": self.url, "keys_url": f"{self.url}/keys"}
        return Teams(APP, password, **urls, **options)

    def build_activity(self, text, conversation=PERSONAL, author=ADA, **fields):
        return {
            "type": "message",
            "id": str(next(self.ids)),
            "timestamp": "2026-03-01T10:00:00.1234567Z",
            "serviceUrl": f"{self.url}/emea/",
            "channelId": "msteams",
            "from": {"id": author, "name": "Ada"},
            "recipient": {"id": BOT},
            "conversation": {"id": conversation, "conversationType": KINDS[conversation.partition(";")[0]]},
            "text": text,
        } | fields

    def sign_request(self, activity, issuer=None, **claims):
        claims = {"iss": "https://api.botframework.com", "aud": APP, "serviceurl": activity["serviceUrl"]} | claims
        return WebhookRequest("POST", (issuer or self.issuer).headers(**claims), {}, json.dumps(activity).encode())

    def get_texts(self):
        return [activity.get("text") for activity in self.messages.values()]

    async def token(self, request):
        expected = {"grant_type": "client_credentials", "client_id": APP, "client_secret": PASSWORD}
        if dict(await request.post()) != expected | {"scope": "https://api.botframework.com/.default"}:
            raise ErrorResponse(400, {"error": "unauthorized_client"})
        self.tokens.add(token := f"granted-{token_hex(8)}")
        return web.json_response({"token_type": "Bearer", "expires_in": 3599, "access_token": token})

    async def keys(self, request):
        return web.json_response({"keys": [self.issuer.jwk | {"endorsements": self.endorsements}]})

    async def post(self, request):
        activity = await self._read_activity(request)
        if info := next((entity for entity in activity.get("entities", ()) if entity["type"] == "streaminfo"), None):
            return self._handle_stream_activity(activity, info)
        if activity["type"] == "typing":
            return web.Response(status=202)
        if not _is_targeted(request):
            activity.pop("recipient", None)
        elif not activity.get("recipient", {}).get("isTargeted") or activity["conversation"]["id"] == PERSONAL:
            raise create_error(400, "Bad Argument")
        self.messages[id := str(next(self.ids))] = activity
        return web.json_response({} if _is_split(activity) else {"id": id}, status=201)

    async def put(self, request):
        activity = await self._read_activity(request)
        if _is_split(activity):
            raise create_error(400, "BadSyntax", "Activity resulted into multiple skype activities")
        self.messages[id := self._get_activity_id(request)] = activity
        return web.json_response({"id": id})

    async def delete(self, request):
        self._authorize(request)
        del self.messages[self._get_activity_id(request)]
        return web.Response()

    async def add_reaction(self, request):
        self._get_reactions(request).add(REACTIONS[request.match_info["reaction"]])
        return web.Response()

    async def remove_reaction(self, request):
        self._get_reactions(request).discard(REACTIONS[request.match_info["reaction"]])
        return web.Response()

    async def get_member(self, request):
        self._authorize(request)
        if request.match_info["id"] != ADA:
            raise create_error(404, "MemberNotFoundInConversation")
        return web.json_response({"id": ADA})

    def _get_reactions(self, request):
        self._authorize(request)
        if request.match_info["reaction"] not in REACTIONS:
            raise create_error(400, "Bad Argument")
        return self.reactions[request.match_info["id"]]

    async def download_image(self, request):
        self._authorize(request)
        return web.Response(body=b"picture")

    async def download_file(self, request):
        return web.Response(body=b"document")

    def _handle_stream_activity(self, activity, info):
        id, kind, sequence = info.get("streamId"), info["streamType"], info.get("streamSequence")
        is_final = kind == "final"
        if activity["conversation"]["id"] != PERSONAL or self.stream_error:
            raise create_stream_error(self.stream_error or "Content stream is not allowed")
        if (
            activity["type"] != ("message" if is_final else "typing")
            or is_final != (sequence is None)
            or not activity["text"]
        ):
            raise create_error(400, "BadRequest", "malformed frame")
        if id is None:
            if sequence != 1 or self.streams:
                raise create_error(400, "BadRequest", "a stream starts at 1, and a chat has one at a time")
            self.streams[id := str(next(self.ids))], self.messages[id] = 1, activity
            return web.json_response({"id": id}, status=201)
        if id not in self.streams:
            raise create_stream_error("Content stream is not allowed on an already completed streamed message")
        previous = self.messages[id]
        if previous["channelData"]["streamType"] == "streaming" and not activity["text"].startswith(previous["text"]):
            raise create_stream_error("Request streamed content should contain the previously streamed content")
        if not is_final and sequence <= self.streams[id]:
            raise create_error(202, "ContentStreamSequenceOrderPreConditionFailed")
        self.streams[id], self.messages[id] = sequence, activity
        if is_final:
            del self.streams[id]
        return web.json_response({}, status=202)

    def _authorize(self, request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.tokens:
            raise create_error(401, "BotNotRegistered")

    def _get_activity_id(self, request):
        activity = self.messages.get(id := request.match_info["id"])
        if activity is None or activity["conversation"]["id"] != request.match_info["conversation"]:
            raise create_error(404, "ActivityNotFoundInConversation")
        return id

    async def _read_activity(self, request):
        self._authorize(request)
        activity, conversation = self.record_fields(request, await request.json()), request.match_info["conversation"]
        if conversation.partition(";messageid=")[0] not in KINDS:
            raise create_error(404, "ConversationNotFound")
        is_empty = activity["type"] == "message" and not (activity.get("text") or activity.get("attachments"))
        if is_empty or activity["from"] != {"id": BOT} or activity["conversation"] != {"id": conversation}:
            raise create_error(400, "Bad Argument")
        if len(activity.get("text", "").encode("utf-16-le")) > 40_000:
            raise create_error(413, "MessageSizeTooBig")
        return activity


def _is_split(activity):
    return activity.get("text") and activity.get("attachments")


def _is_targeted(request):
    return request.query.get("isTargetedActivity") == "true"
