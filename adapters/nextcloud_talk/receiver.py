"""The Talk bot webhook. Requests are signed with HMAC-SHA256, keyed by `bot_secret`."""

import hmac
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import StaticAccountReceiver, WebhookRequest, build_unsupported, find_id, hash_payload, same_secret
from . import events
from .events import ROOM_TOKEN


def compute_signature(secret: str, random: str, payload: bytes) -> str:
    return hmac.new(secret.encode(), random.encode(errors="replace") + payload, "sha256").hexdigest()


class TalkReceiver(StaticAccountReceiver):
    serves_webhook = True

    def __init__(self, server: str, secret: str, user: str | None) -> None:
        self.account_id, self._secret = server, secret
        self._actor = user and f"users/{user}".lower()
        # Talk delivers no bot's message to a bot. It delivers a user's, and a user's login can differ from their id.
        self.echoes = user is not None

    async def verify(self, request: WebhookRequest) -> bool:
        random, digest = (request.headers.get(f"x-nextcloud-talk-{name}", "") for name in ("random", "signature"))
        return bool(random) and same_secret(digest.lower(), compute_signature(self._secret, random, request.body))

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        # A reaction has no id, and a repeated one can have the same payload. The signature covers a random value, so
        # it is equal only in a replay of the request.
        signature = request.headers.get("x-nextcloud-talk-signature", "").lower()
        return [
            replace(event, event_id=hash_payload([event.event_id, signature])) if event.kind == "reaction" else event
            for event in self.translate(msgspec.json.decode(request.body))
        ]

    def find_target(self, raw: Json) -> Target | None:
        # `Join` and `Leave` have the conversation as their object.
        token = find_id(raw, "object.id" if find_id(raw, "type") in ("Join", "Leave") else "target.id")
        return Target("group", token) if token and ROOM_TOKEN.fullmatch(token) else None

    def translate(self, raw: Json) -> Sequence[Incoming]:
        if msgspec.convert(raw, Json).get("type") not in events.EVENT_TYPES:
            return [build_unsupported(hash_payload(raw), self.find_target(raw), raw)]
        return [events.translate(raw, self._actor)]
