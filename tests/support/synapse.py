"""Runs a real Synapse on loopback, with a client for test users. Synapse is AGPL, so it is never imported."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from urllib.parse import quote

import aiohttp
import pytest
from yarl import URL

from .ports import allocate_port
from .server_process import run_server_process, skip_or_fail

PYTHON = Path(os.environ.get("SYNAPSE_PYTHON") or Path(__file__).parents[2] / ".venv/synapse/bin/python")
SYNAPSE_XDIST_GROUP = pytest.mark.xdist_group("synapse")
"""Keeps the tests in one xdist worker, so that a run starts one server."""
ENCRYPTED = {"algorithm": "m.megolm.v1.aes-sha2"}

_PASSWORD = "test-only"
_UNLIMITED = {"per_second": 10_000, "burst_count": 10_000}
_SETTINGS = {
    "server_name": "localhost",
    "report_stats": False,
    "database": {"name": "sqlite3", "args": {"database": ":memory:"}},
    "media_store_path": "media",
    "signing_key": "ed25519 test " + "A" * 43,
    "macaroon_secret_key": "test-only",
    "trusted_key_servers": [],
    "federation_domain_whitelist": [],
    "enable_registration": True,
    "enable_registration_without_verification": True,
    "bcrypt_rounds": 4,
    "presence": {"enabled": False},
    "log_config": "log.yaml",
    "rc_message": _UNLIMITED,
    "rc_registration": _UNLIMITED,
    "rc_room_creation": _UNLIMITED,
    "rc_joins": {"local": _UNLIMITED},
    "rc_login": {"address": _UNLIMITED, "account": _UNLIMITED},
}
_LOGGING = {
    "version": 1,
    "handlers": {"errors": {"class": "logging.StreamHandler"}},
    "root": {"level": "WARNING", "handlers": ["errors"]},
}


@contextmanager
def run_synapse(directory):
    """Yield the server's URL."""
    if not PYTHON.exists():
        skip_or_fail("Synapse is not installed: `make test` installs it, or set SYNAPSE_PYTHON")
    port = allocate_port()
    listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{"names": ["client"]}]}
    (directory / "homeserver.yaml").write_text(json.dumps(_SETTINGS | {"listeners": [listener]}))
    (directory / "log.yaml").write_text(json.dumps(_LOGGING))
    with run_server_process([PYTHON, "-m", "synapse.app.homeserver", "-c", "homeserver.yaml"], directory, port):
        yield f"http://127.0.0.1:{port}"


class User:
    """A client for one login. It shares no code with the adapter."""

    def __init__(self, url, login=None):
        login = login or {}
        self.url = url
        self.id, self.token, self.device = (login.get(key) for key in ("user_id", "access_token", "device_id"))

    @classmethod
    async def register(cls, url, name):
        body = {"username": f"{name}-{token_hex(4)}", "password": _PASSWORD, "auth": {"type": "m.login.dummy"}}
        return cls(url, await cls(url).call("POST", "register", body=body))

    async def on_new_device(self):
        body = {"type": "m.login.password", "identifier": {"type": "m.id.user", "user": self.id}, "password": _PASSWORD}
        return User(self.url, await self.call("POST", "login", body=body))

    async def call(self, method, *path, body=None, **params):
        address = "client/v3/" + "/".join(quote(part, safe="") for part in path)
        return json.loads(await self._request(method, address, json=body, params=params))

    async def download(self, uri):
        return await self._request("GET", f"client/v1/media/download/{uri.removeprefix('mxc://')}")

    async def upload(self, data):
        return json.loads(await self._request("POST", "media/v3/upload", data=data))["content_uri"]

    async def open_room(self, *members, **settings):
        body = {"preset": "public_chat", **settings}
        room = (await self.call("POST", "createRoom", body=body))["room_id"]
        for member in members:
            await member.call("POST", "join", room, body={})
        return room

    async def invite(self, room, guest):
        await self.call("POST", "rooms", room, "invite", body={"user_id": guest.id})

    async def encrypt(self, room):
        await self.call("PUT", "rooms", room, "state", "m.room.encryption", "", body=ENCRYPTED)

    async def post(self, room, content, kind="m.room.message"):
        return (await self.call("PUT", "rooms", room, "send", kind, token_hex(8), body=content))["event_id"]

    async def say(self, room, text, fields=None):
        return await self.post(room, {"msgtype": "m.text", "body": text} | (fields or {}))

    async def redact(self, room, event_id):
        await self.call("PUT", "rooms", room, "redact", event_id, token_hex(8), body={})

    async def history(self, room, author):
        """Return every message event of `author`, oldest first, including edits and redacted events."""
        event_filter = json.dumps({"senders": [author.id], "types": ["m.room.message", "m.room.encrypted"]})
        events = (await self.call("GET", "rooms", room, "messages", dir="b", limit=1000, filter=event_filter))["chunk"]
        assert len(events) < 1000
        return events[::-1]

    async def shown(self, room, author):
        """Return the content that a client shows, by event id: with edits applied, and without redacted messages."""
        shown = {}
        for event in await self.history(room, author):
            content = event["content"]
            relation = content.get("m.relates_to", {})
            if relation.get("rel_type") != "m.replace":
                shown |= {event["event_id"]: content} if content else {}
            elif original := shown.get(relation["event_id"]):
                relation_fields = {key: original[key] for key in original.keys() & {"m.relates_to"}}
                shown[relation["event_id"]] = content["m.new_content"] | relation_fields
        return shown

    async def list_reactions(self, room, author):
        """Return the reactions of `author` that are not redacted, as `(event id, emoji)`."""
        event_filter = json.dumps({"senders": [author.id], "types": ["m.reaction"]})
        events = (await self.call("GET", "rooms", room, "messages", dir="f", limit=1000, filter=event_filter))["chunk"]
        relations = [event["content"]["m.relates_to"] for event in events if event["content"]]
        return [(relation["event_id"], relation["key"]) for relation in relations]

    async def texts(self, room, author):
        return [content["body"] for content in (await self.shown(room, author)).values()]

    async def _request(self, method, path, **options):
        url, headers = URL(f"{self.url}/_matrix/{path}", encoded=True), {}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        async with aiohttp.request(method, url, headers=headers, **options) as response:
            body = await response.read()
            assert response.status == 200, body
            return body
