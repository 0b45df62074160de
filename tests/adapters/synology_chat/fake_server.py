"""A fake Synology NAS."""

import json
import re
from urllib.parse import urlencode

from aiohttp import web

from sendledger.adapters import WebhookRequest
from sendledger.testkit.contract import Seen
from tests.support.fake_server import ErrorResponse, FakeServer

TOKENS = {"chatbot": "onlyTheBotKnows", "incoming": "onlyTheHookKnows"}
OUTGOING = "theOutgoingToken"


def build_error(code):
    return {"success": False, "error": {"code": code, "errors": "refused"}}


def require(condition, code):
    if not condition:
        raise ErrorResponse(200, build_error(code))


class NasServer(FakeServer):
    def __init__(self, **options):
        super().__init__(**options)
        self.posted, self.message_count = [], 0

    def routes(self):
        return [web.post("/webapi/entry.cgi", self.post), web.get("/webapi/{script}", self.query)]

    async def query(self, request):
        is_public = request.match_info["script"] == "query.cgi"
        require(is_public or request.query["token"].strip('"') == TOKENS["chatbot"], 404)
        if request.query["method"] == "post_file_get":
            require(request.query["post_id"] == "1", 120)
            return web.Response(body=b"%PDF")
        return web.json_response({"success": True, "data": {}})

    async def post(self, request):
        query = request.query
        require((query["api"], query["version"]) == ("SYNO.Chat.External", "2"), 102)
        require(query["token"].strip('"') == TOKENS[query["method"]], 404)
        require(request.content_type == "application/x-www-form-urlencoded", 120)
        payload = json.loads((await request.post())["payload"])
        require(0 < len(payload["text"].encode("utf-16-le")) <= 4000, 410)
        require(query["method"] == "incoming" or payload.get("user_ids") == [5], 800)
        text = re.sub(r"<(https?://[^|>]+)(?:\|([^>]*))?>", lambda link: link[2] or link[1], payload["text"])
        file = await self.fetch(payload["file_url"]) if "file_url" in payload else None
        self.posted.append(Seen(text, file=file, pings="@channel" in text, native=payload))
        return web.json_response({"success": True})


def build_integration_url(nas, method):
    return f"{nas}/webapi/entry.cgi?api=SYNO.Chat.External&method={method}&version=2&token=%22{TOKENS[method]}%22"


def build_webhook_request(**fields):
    body = urlencode({"token": OUTGOING, "username": "ada", "timestamp": "1750000000000"} | fields).encode()
    return WebhookRequest("POST", {"content-type": "application/x-www-form-urlencoded"}, {}, body)
