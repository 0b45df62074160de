"""Receives by long polling `/sync`.

The cursor stores the sync token and the deferred work: events whose room key is missing, and joins to retry. That
work therefore survives a restart, and does not block other events.
"""

import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from uuid import uuid4

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..call import PlatformError
from ..receiver import Inbox, Receiver
from ..support.paging import retry_rate_limited
from . import backfill
from .api import Homeserver
from .encryption import NOT_CONFIGURED, Encryption
from .events import RoomContext, parse_relation, translate
from .targets import EVENT_ID

POLL_SECONDS = 25
TIMELINE_LIMIT = 50
KEY_TIMEOUT_SECONDS = 7 * 86400.0
MAX_PENDING_KEYS = 200
MAX_JOIN_ATTEMPTS = 5

_RATE_LIMITED = "the homeserver's rate limit delays reading a room"
_EXCLUDE_ALL = {"not_types": ["*"]}
log = logging.getLogger("sendledger")


class _PendingKey(Struct, array_like=True):
    room: str
    session: str
    first_event: str
    since: float


class _Cursor(Struct, omit_defaults=True):
    token: str | None = None
    keys: list[_PendingKey] = []
    joins: dict[str, int] = {}
    """The remaining attempts, by room id."""


class MatrixReceiver(Receiver):
    listens = True
    typing_duration_seconds = 5.0

    def __init__(self, server: Homeserver, encryption: Encryption, inviters: Sequence[str], timeout: float) -> None:
        self._server = server
        self._encryption = encryption
        self._inviters = inviters
        self._timeout = timeout
        self._user_id = ""

    async def account(self) -> str:
        self._user_id = (await self._server.get_identity()).user_id
        return self._user_id

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return [translate(raw, self._user_id, RoomContext())]

    async def listen(self, inbox: Inbox) -> None:
        if self._encryption.device is not None:
            await self._encryption.device.publish_identity()
        sync_loop = SyncLoop(self._server, self._encryption, self._inviters, await self.account(), inbox)
        while True:
            await sync_loop.sync_once(self._timeout)

    async def typing(self, target: Target) -> None:
        body = {"typing": True, "timeout": int(self.typing_duration_seconds * 1000)}
        await self._server.request("PUT", "rooms", target.id, "typing", await self.account(), body=body)

    async def download(self, attachment: Attachment) -> bytes:
        reference = attachment.reference or {}
        if "file" in reference:
            return await self._encryption.require_device().download(reference["file"])
        return await self._server.download(reference.get("url", ""))


class SyncLoop:
    def __init__(
        self, server: Homeserver, encryption: Encryption, inviters: Sequence[str], user_id: str, inbox: Inbox
    ) -> None:
        self._server = server
        self._device = encryption.device
        self._inviters = inviters
        self._user_id = user_id
        self._inbox = inbox
        self._cursor = msgspec.json.decode(inbox.cursor() or "{}", type=_Cursor)
        self._members: dict[str, dict[str, str | None]] = {}

    async def sync_once(self, timeout: float) -> None:
        since = self._cursor.token
        params: dict[str, str | int] = {"filter": _build_filter(is_initial=since is None)}
        if since is not None:
            params |= {"since": since, "timeout": POLL_SECONDS * 1000}
        sync = await self._server.request("GET", "sync", params=params, timeout=POLL_SECONDS + timeout)
        rooms, until = sync.get("rooms", {}), sync["next_batch"]
        if self._device is not None:
            await self._device.process_sync(sync)
        await self._deliver_deferred()
        # The initial sync contains only history.
        for room, room_update in rooms.get("join", {}).items() if since else ():
            if backfill.list_member_events(room_update):
                self._members.pop(room, None)
            pages = backfill.fetch_new_events(self._server, room, room_update, since or "", until, self._retry)
            await self._deliver(room, pages)
        await self._accept_invitations(rooms.get("invite", {}))
        self._cursor.token = until
        await self._inbox.deliver([], msgspec.json.encode(self._cursor).decode())

    async def _retry[T](self, request: Callable[[], Awaitable[T]]) -> T:
        """Repeat `request` after a 429. Raising would restart the sync, and a long gap would never be filled."""
        try:
            return await retry_rate_limited(request, lambda: self._inbox.report_problem("rate_limit", _RATE_LIMITED))
        finally:
            self._inbox.report_problem("rate_limit", None)

    async def _deliver(self, room: str, pages: AsyncIterator[list[Json]], *, wait_for_keys: bool = True) -> None:
        try:
            async for page in pages:
                relevant = filter(self._is_relevant, page)
                translated = [await self._translate_event(room, event, wait_for_keys) for event in relevant]
                if events := [event for event in translated if event is not None]:
                    await self._inbox.deliver(events)
        except PlatformError as error:
            if error.failure.kind not in ("permission", "not_found"):
                raise
            log.warning("the Matrix room %s can no longer be read: %s", room, error.failure)

    def _is_relevant(self, event: Json) -> bool:
        # Recording the bot's own preview edits would store the accumulated text once per edit.
        is_own_edit = event["sender"] == self._user_id and parse_relation(event).rel_type == "m.replace"
        return "state_key" not in event and not is_own_edit

    async def _translate_event(self, room: str, event: Json, wait_for_keys: bool) -> Incoming | None:
        event, rejection_reason = event | {"room_id": room}, None
        if event["sender"] == self._user_id:
            return translate(event, self._user_id, RoomContext())
        if event["type"] == "m.room.encrypted" and event["content"]:
            if self._device is None:
                rejection_reason = NOT_CONFIGURED
            elif wait_for_keys and await self._defer_if_key_missing(room, event):
                return None
            elif (plaintext := await self._device.decrypt(room, event)) is None:
                rejection_reason = "it cannot be decrypted"
            elif await self._device.is_key_of_sender(room, event):
                event = plaintext
            else:
                rejection_reason = "its room key did not come from a device of its sender"
        members = await self._retry(partial(self._get_members, room))
        context = RoomContext(members, await self._retry(partial(self._fetch_parent, room, event)))
        incoming = translate(event, self._user_id, context)
        return replace(incoming, rejection_reason=rejection_reason) if rejection_reason else incoming

    async def _defer_if_key_missing(self, room: str, event: Json) -> bool:
        assert self._device is not None
        session = event["content"].get("session_id")
        if not (isinstance(session, str) and session.isascii() and 0 < len(session) <= 64):
            return False
        pending = self._cursor.keys
        # Defer even if the key has just arrived, so that the session's events stay in order.
        if any((key.room, key.session) == (room, session) for key in pending):
            return True
        if await self._device.has_key(room, session):
            return False
        log.warning("a message from %s in the Matrix room %s waits for its key", event["sender"], room)
        pending.append(_PendingKey(room, session, event["event_id"], time.time()))
        return True

    async def _deliver_deferred(self) -> None:
        """Deliver the events whose key has arrived. Those whose key timed out are recorded as dropped."""
        pending = self._cursor.keys
        for key in list(pending) if self._device else ():
            assert self._device is not None
            is_expired = time.time() - key.since > KEY_TIMEOUT_SECONDS or len(pending) > MAX_PENDING_KEYS
            if is_expired or await self._device.has_key(key.room, key.session):
                await self._deliver(key.room, self._fetch_deferred_events(key), wait_for_keys=False)
                pending.remove(key)

    async def _fetch_deferred_events(self, key: _PendingKey) -> AsyncIterator[list[Json]]:
        start = await self._server.get_token_before(key.room, key.first_event)
        # No `end`: with a sync token there, Synapse returns nothing if the first event is also the newest.
        async for page in self._server.paginate_events(
            key.room, {"types": ["m.room.encrypted"]}, start, retry=self._retry
        ):
            yield [event for event in page if event["content"].get("session_id") == key.session]

    async def _get_members(self, room: str) -> dict[str, str | None]:
        if room not in self._members:
            joined = (await self._server.request("GET", "rooms", room, "joined_members"))["joined"]
            self._members[room] = {user: member.get("display_name") for user, member in joined.items()}
        return self._members[room]

    async def _fetch_parent(self, room: str, event: Json) -> Json | None:
        relation = parse_relation(event)
        parent = relation.target_id or relation.reply_to
        # The id is untrusted, and an invalid one must not block the room.
        if not (parent and EVENT_ID.fullmatch(parent)):
            return None
        try:
            return await self._server.get_event(room, parent)
        except PlatformError as error:
            if error.failure.is_retryable:
                raise
            return None

    async def _accept_invitations(self, invitations: Json) -> None:
        joins = self._cursor.joins
        for room, room_update in invitations.items():
            # The real invitation follows the state events that the inviter's server supplied.
            members = backfill.list_member_events(room_update)
            inviters = [event.get("sender") for event in members if event.get("state_key") == self._user_id]
            if "*" in self._inviters or (inviters and inviters[-1] in self._inviters):
                joins[room] = MAX_JOIN_ATTEMPTS
        for room in list(joins):
            remaining = joins.pop(room) - 1
            try:
                await self._server.request("POST", "join", room, body={})
            except PlatformError as error:
                if error.failure.kind == "rate_limit":
                    raise
                log.warning("cannot join the Matrix room %s: %s", room, error.failure)
                if remaining and error.failure.is_retryable:
                    joins[room] = remaining


def _build_filter(*, is_initial: bool) -> str:
    room = {
        "timeline": {"types": backfill.TYPES, "limit": 1 if is_initial else TIMELINE_LIMIT},
        "state": _EXCLUDE_ALL if is_initial else {"types": [backfill.MEMBER]},
        "ephemeral": _EXCLUDE_ALL,
        "account_data": _EXCLUDE_ALL,
    }
    # Synapse caches an initial sync, so a repeated one would report later history as new. The UUID prevents that.
    presence = {"not_types": ["*", uuid4().hex]} if is_initial else _EXCLUDE_ALL
    return json.dumps({"room": room, "presence": presence, "account_data": _EXCLUDE_ALL})
