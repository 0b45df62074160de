"""Receives posts through the WebSocket, and button clicks and slash commands through a webhook."""

import asyncio
import json
from collections.abc import Sequence
from itertools import count

import msgspec

from ...domain.content import Attachment
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ...domain.value import Json
from ..receiver import Inbox, Receiver, WebhookRequest, WebhookResponse, create_unparsable_event, require_reference
from ..support.backfill import CursorBackfill, read_if_allowed
from ..transport.websocket import WebSocket, connect
from . import callbacks, events
from .api import RestApi
from .events import EVENT_TYPES
from .payloads import Channel, User

PING_SECONDS = 30.0

_CALLBACK_FIELDS = ("trigger_id", "channel_id", "user_id", "user_name", "post_id", "root_id", "command", "text")
"""Excludes the credentials: the token, the response URL and a button's signature."""


class MattermostReceiver(Receiver):
    listens = True
    typing_duration_seconds = 5.0
    ack_response = WebhookResponse(body=b"{}", content_type="application/json")

    _bot_user: User

    def __init__(self, api: RestApi, callback_handler: callbacks.Callbacks) -> None:
        self._api = api
        self._callbacks = callback_handler
        self.serves_webhook = callback_handler.needs_webhook
        self._channel_types: dict[str, str] = {}
        self._backfill = CursorBackfill("Mattermost", self._list_active_channel_ids, self._fetch_missed_posts)
        self._resume_params: dict[str, str | int] = {}

    async def account(self) -> str:
        self._bot_user = await self._api.get_current_user()
        return self._bot_user.id

    def translate(self, raw: Json) -> Sequence[Incoming]:
        return [events.translate(raw, self._bot_user)]

    async def listen(self, inbox: Inbox) -> None:
        """After a short disconnection the server replays missed events. Otherwise `hello` triggers a backfill."""
        url = self._api.build_url("websocket").with_query(self._resume_params)
        try:
            async with self._backfill.run(inbox), connect(self._api.http, url, headers=self._api.headers) as socket:
                await self._consume_frames(socket)
        except asyncio.CancelledError:  # The backfill's queue is cleared, so the next connection needs a `hello`.
            self._resume_params = {}
            raise

    async def verify(self, request: WebhookRequest) -> bool:
        return self._callbacks.verify(request)

    async def parse(self, request: WebhookRequest) -> Sequence[Incoming]:
        fields = callbacks.parse_request(request)
        data = {name: fields[name] for name in _CALLBACK_FIELDS if name in fields}
        if "command" not in fields:
            context = msgspec.convert(fields, callbacks.ActionRequest).context
            data |= {"value": context.selected_value, "root_id": context.thread}
        data = await self._add_channel_type(data, str(data.get("channel_id")))
        return self.translate({"event": "callback", "data": data})

    async def typing(self, target: Target) -> None:
        request = {"channel_id": target.id, "parent_id": target.thread or ""}
        await self._api.request("POST", self._api.build_url("users", self._bot_user.id, "typing"), object, json=request)

    async def download(self, attachment: Attachment) -> bytes:
        url = self._api.build_url("files", require_reference(attachment)["id"])
        return await self._api.http.download(url, headers=self._api.headers)

    async def _consume_frames(self, socket: WebSocket) -> None:
        ping_ids = count(1)
        while True:
            if (frame := await socket.poll(PING_SECONDS)) is None:
                await socket.send({"seq": next(ping_ids), "action": "ping"})
                continue
            if frame.get("event") == "hello":
                self._backfill.mark_connected()
                self._resume_params = {"connection_id": frame["data"].get("connection_id", "")}
            elif self._resume_params:
                await self._backfill.deliver(await self._translate_frame(frame))
            if self._resume_params and "event" in frame:
                self._resume_params["sequence_number"] = frame["seq"] + 1

    async def _translate_frame(self, frame: Json) -> Sequence[Incoming]:
        match frame:
            case {"event": kind, "data": dict(data), "broadcast": {"channel_id": str(id)}} if kind in EVENT_TYPES:
                try:
                    return self.translate({"event": kind, "data": await self._add_channel_type(data, id)})
                except ValueError as error:
                    return [create_unparsable_event(frame, error, events.find_target(frame))]
        return []

    async def _add_channel_type(self, data: Json, channel_id: str) -> Json:
        """Only `posted` events include `channel_type`."""

        async def fetch_channel() -> list[Channel]:
            return [await self._api.get(Channel, "channels", channel_id)]

        if "channel_type" not in data and channel_id not in self._channel_types:
            for channel in await read_if_allowed(f"the Mattermost channel {channel_id}", fetch_channel):
                self._channel_types[channel_id] = channel.type
        return {"channel_type": self._channel_types.get(channel_id, ""), **data, "channel_id": channel_id}

    async def _list_active_channel_ids(self, since: float) -> list[str]:
        channels = await self._api.get(list[Channel], "users", self._bot_user.id, "channels")
        self._channel_types |= {channel.id: channel.type for channel in channels}
        return [channel.id for channel in channels if channel.last_post_at >= since * 1000]

    async def _fetch_missed_posts(self, channel_id: str, since: float) -> list[Incoming]:
        history = self._api.paginate_posts(channel_id, since, self._backfill.retry_rate_limited)
        posts = {post["id"]: post async for post in history if post["create_at"] >= since * 1000}
        payloads = [
            {"channel_type": self._channel_types[channel_id], "post": json.dumps(post)}
            for post in reversed(posts.values())
        ]
        return [events.translate({"event": "posted", "data": data}, self._bot_user) for data in payloads]
