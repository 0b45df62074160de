"""A fake Nextcloud server with Talk and one conversation."""

import hmac
import json
import time
from base64 import b64encode
from itertools import count
from secrets import token_hex

from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.adapters.nextcloud_talk import NextcloudTalk
from tests.support.fake_server import ErrorResponse, FakeServer

SECRET, ROOM = "only-talk-knows-" * 3, "n3xtc10ud"
USER = {"user": "robot", "app_password": "only-nextcloud-knows"}
BASIC = b64encode(":".join(USER.values()).encode()).decode()
OCS_ERROR = {"ocs": {"meta": {"status": "failure"}, "data": []}}
DAV_ERROR = '<?xml version="1.0"?><d:error xmlns:d="DAV:" xmlns:s="http://sabredav.org/ns"/>'
OCS = "/ocs/v2.php"
TALK = f"{OCS}/apps/spreed/api/v1"


def build_response(data, status=200, headers=None):
    return web.json_response({"ocs": {"meta": {"statuscode": status}, "data": data}}, status=status, headers=headers)


def compute_signature(payload):
    return hmac.new(SECRET.encode(), payload, "sha256").hexdigest()


class TalkServer(FakeServer):
    def __init__(self):
        super().__init__()
        self.history, self.files, self.directories = {}, {}, {""}
        self.ids, self.expiration, self.shared = count(1), 0, set()

    def routes(self):
        return [
            web.post(TALK + "/bot/{token}/message", self.post),
            web.post(TALK + "/chat/{token}", self.post),
            web.get(TALK + "/chat/{token}", self.read),
            web.put(TALK + "/chat/{token}/{id}", self.edit),
            web.delete(TALK + "/chat/{token}/{id}", self.delete),
            web.route("*", TALK + "/bot/{token}/reaction/{id}", self.react),
            web.route("*", TALK + "/reaction/{token}/{id}", self.react),
            web.get(OCS + "/apps/spreed/api/v4/room/{token}", self.get_room),
            web.post(OCS + "/apps/files_sharing/api/v1/shares", self.share),
            web.get(OCS + "/cloud/capabilities", self.get_capabilities),
            web.get(OCS + "/cloud/user", self.get_user),
            web.route("*", "/remote.php/dav/files/robot{path:.+}", self.handle_dav),
        ]

    def adapter(self, bot_secret=SECRET, **options):
        return NextcloudTalk(self.url, bot_secret, **options)

    def add(self, message, actor="users/ada", **fields):
        id, (kind, name) = next(self.ids), actor.split("/")
        record = {"id": id, "message": message, "actorType": kind, "actorId": name, "timestamp": int(time.time())}
        self.history[id] = record | fields
        return self.history[id]

    def list_sent_messages(self):
        return [
            message for message in self.history.values() if message["actorId"] != "ada" and not message.get("deleted")
        ]

    def build_signed_request(self, record, parameters=(), type="Create", name="message"):
        content = json.dumps({"message": record["message"], "parameters": parameters})
        event = {
            "type": type,
            "actor": {"type": "Person", "id": f"{record['actorType']}/{record['actorId']}", "name": "Ada"},
            "object": {"type": "Note", "id": str(record["id"]), "name": name, "content": content},
            "target": {"type": "Collection", "id": ROOM, "name": "Crew"},
        }
        if "threadId" in record:
            event["object"]["threadId"] = record["threadId"]
        random, body = token_hex(32), json.dumps(event).encode()
        headers = {
            "x-nextcloud-talk-random": random,
            "x-nextcloud-talk-signature": compute_signature(random.encode() + body),
        }
        return WebhookRequest("POST", headers, {}, body)

    async def post(self, request):
        fields, is_bot = self.record_fields(request, await request.json()), "/bot/" in request.path
        self._authenticate(request, payload=fields["message"] if is_bot else None)
        if len(fields["message"]) > 32_000:
            raise ErrorResponse(413, OCS_ERROR)
        if not fields["message"].strip() or len(fields["referenceId"]) > 64:
            raise ErrorResponse(400, OCS_ERROR)
        if any(fields[name] not in self.history for name in ("replyTo", "threadId") if name in fields):
            raise ErrorResponse(400, OCS_ERROR)
        record = self.add(actor="bots/bot-1" if is_bot else "users/robot", **fields)
        return build_response(None if is_bot else record, 201)

    async def read(self, request):
        self._authenticate(request)
        assert (request.query["lookIntoFuture"], request.query["setReadMarker"]) == ("0", "0")
        before = int(request.query["lastKnownMessageId"]) or float("inf")
        page = [message for message in reversed(self.history.values()) if message["id"] < before]
        page = page[: min(200, int(request.query["limit"]))]
        return (
            build_response(page, headers={"X-Chat-Last-Given": str(page[-1]["id"])})
            if page
            else web.Response(status=304)
        )

    async def edit(self, request):
        self._get_comment(request)["message"] = (await request.json())["message"]
        return build_response({"id": next(self.ids)})

    async def delete(self, request):
        self._get_comment(request)["deleted"] = True
        return build_response({"id": next(self.ids)})

    async def react(self, request):
        emoji = request.query["reaction"]
        self._authenticate(request, payload=emoji if "/bot/" in request.path else None)
        if (record := self.history.get(int(request.match_info["id"]))) is None:
            raise ErrorResponse(404, OCS_ERROR)
        reactions = record.get("reactions", [])
        if request.method == "POST":
            record["reactions"] = sorted({*reactions, emoji})
            return build_response(None, 200 if emoji in reactions else 201)
        if emoji not in reactions:
            raise ErrorResponse(404, OCS_ERROR)
        reactions.remove(emoji)
        return build_response(None)

    async def get_room(self, request):
        self._authenticate(request)
        return build_response({"actorId": "robot", "messageExpiration": self.expiration})

    async def share(self, request):
        self._authenticate(request)
        fields = await request.json()
        if (fields["shareType"], fields["shareWith"]) != (10, ROOM) or fields["path"] not in self.files:
            raise ErrorResponse(404, OCS_ERROR)
        metadata = json.loads(fields["talkMetaData"])
        is_duplicate = fields["path"] in self.shared
        self.shared.add(fields["path"])
        self.add("", "users/robot", path=fields["path"], referenceId=fields["referenceId"], **metadata)
        if is_duplicate:
            raise ErrorResponse(403, OCS_ERROR)
        return build_response({"id": "900"})

    async def get_capabilities(self, request):
        return build_response({"capabilities": {"spreed": {"features": ["bots-v1"]}}})

    async def get_user(self, request):
        self._authenticate(request)
        return build_response({"id": "robot"})

    async def handle_dav(self, request):
        self._authenticate(request)
        path = request.match_info["path"]
        if path in self.directories:
            return web.Response(status=405, text=DAV_ERROR, content_type="application/xml")
        if path.rpartition("/")[0] not in self.directories:
            return web.Response(status=409, text=DAV_ERROR, content_type="application/xml")
        if request.method == "MKCOL":
            self.directories.add(path)
        else:
            self.files[path] = await request.read()
        return web.Response(status=201)

    def _authenticate(self, request, payload=None):
        headers = request.headers
        if payload is None:
            is_authorized = headers.get("Authorization") == f"Basic {BASIC}"
        else:
            random = headers.get("X-Nextcloud-Talk-Bot-Random", "")
            expected = compute_signature((random + payload).encode())
            is_authorized = len(random) >= 32 and headers["X-Nextcloud-Talk-Bot-Signature"] == expected
        if not is_authorized or headers.get("OCS-APIRequest") != "true":
            raise ErrorResponse(401, OCS_ERROR)
        if request.match_info.get("token", ROOM) != ROOM:
            raise ErrorResponse(404, OCS_ERROR)

    def _get_comment(self, request):
        self._authenticate(request)
        if (record := self.history.get(int(request.match_info["id"]))) is None:
            raise ErrorResponse(404, OCS_ERROR)
        if record.get("deleted"):
            raise ErrorResponse(405, OCS_ERROR)
        return record
