"""A relay with the authentication and rate-limit behaviours that nostr-sdk's relay lacks."""

import json
import time

import nostr_sdk as sdk
from aiohttp import web

from tests.support.fake_server import FakeServer


class FakeRelay(FakeServer):
    """`mode` is how it treats an unauthenticated request for gift wraps.

    `strfry` closes it with a prefixed reason. `hint` ends it with NIP-67's hint. `silent` returns nothing, after a
    challenge on connect. `late` returns nothing, and sends no challenge until `send_challenges`. `open` serves it.
    """

    def __init__(self, mode="open"):
        super().__init__()
        self.mode, self.accepts_authentication, self.page_size = mode, True, 100
        self.events, self.frames, self.subscriptions, self.authenticated = {}, [], {}, set()
        self.find_delay = lambda frame: None
        """Returns the milliseconds with which to reject `frame` as rate-limited."""

    def routes(self):
        return [web.get("/", self.serve)]

    @property
    def socket_url(self):
        return f"ws://127.0.0.1:{self.port}"

    async def send_challenges(self):
        for socket in self.sockets:
            await socket.send_json(["AUTH", "challenge"])

    async def store(self, event):
        self.events[event["id"]] = event
        for (socket, id), event_filter in list(self.subscriptions.items()):
            if not socket.closed and self._is_visible(event, event_filter, socket):
                await socket.send_json(["EVENT", id, event])

    async def serve(self, request):
        async with self.websocket(request) as socket:
            if self.mode == "silent":
                await socket.send_json(["AUTH", "challenge"])
            async for message in socket:
                self.frames.append((time.monotonic(), frame := message.json()))
                for response in await self._handle_frame(socket, frame):
                    await socket.send_json(response)
        return socket

    async def _handle_frame(self, socket, frame):
        match frame, self.find_delay(frame):
            case ["EVENT", event], str(delay):
                return [["OK", event["id"], False, "rate-limited: slow down", delay]]
            case ["REQ", id, _], str(delay):
                return [["CLOSED", id, "rate-limited: slow down", delay]]
            case ["EVENT", event], _:
                await self.store(event)
                return [["OK", event["id"], True, ""]]
            case ["AUTH", event], _:
                assert sdk.Event.from_json(json.dumps(event)).verify()
                assert event["tags"] == [["relay", self.socket_url], ["challenge", "challenge"]]
                if not self.accepts_authentication:
                    return [["OK", event["id"], False, "restricted: members only"], ["AUTH", "challenge"]]
                self.authenticated.add(socket)
                return [["OK", event["id"], True, ""]]
            case ["REQ", id, event_filter], _:
                return self._open_subscription(socket, id, event_filter)
            case ["CLOSE", id], _:
                self.subscriptions.pop((socket, id), None)
        return []

    def _open_subscription(self, socket, id, event_filter):
        if socket not in self.authenticated and self.mode == "strfry":
            return [["AUTH", "challenge"], ["CLOSED", id, "ERROR: auth-required: requested filter requires it"]]
        if socket not in self.authenticated and self.mode == "hint":
            return [["AUTH", "challenge"], ["EOSE", id, ["auth", "finish"]]]
        self.subscriptions[socket, id] = event_filter
        events = sorted(self.events.values(), key=lambda event: -event["created_at"])
        page = [event for event in events if self._is_visible(event, event_filter, socket)]
        return [*(["EVENT", id, event] for event in page[: event_filter.get("limit", self.page_size)]), ["EOSE", id]]

    def _is_visible(self, event, event_filter, socket):
        return (
            (self.mode == "open" or socket in self.authenticated)
            and event["kind"] in event_filter["kinds"]
            and event["pubkey"] in event_filter.get("authors", [event["pubkey"]])
            and all(["p", key] in event["tags"] for key in event_filter.get("#p", ()))
            and event_filter.get("since", 0) <= event["created_at"] <= event_filter.get("until", float("inf"))
        )
