"""A fake Discord gateway. A session retains its dispatches for a resume."""

import asyncio
from dataclasses import dataclass, field
from secrets import token_hex

from aiohttp import WSMsgType

MESSAGE_CONTENT = 1 << 15
_INTENTS = {"MESSAGE_CREATE": (9, 12), "MESSAGE_UPDATE": (9, 12), "MESSAGE_REACTION_ADD": (10, 13)}


@dataclass
class Session:
    user: dict
    intents: int
    frames: list = field(default_factory=list)
    outbox: asyncio.Queue | None = None

    def dispatch(self, kind, data):
        self.frames.append({"op": 0, "t": kind, "s": len(self.frames) + 1, "d": data})
        if self.outbox:
            self.outbox.put_nowait(self.frames[-1])


class FakeGateway:
    def __init__(self, server):
        self.sessions, self.received = {}, []
        self.interval, self.acks_heartbeats, self.remaining = 41_250, True, 1000
        self._server = server

    def list_payloads(self, op):
        return [frame["d"] for frame in self.received if frame["op"] == op]

    def is_connected(self, user):
        return any(session.outbox and session.user is user for session in self.sessions.values())

    def dispatch(self, kind, data):
        for session in self.sessions.values():
            if kind in _INTENTS and not session.intents >> _INTENTS[kind]["guild_id" not in data] & 1:
                continue
            is_restricted = "content" in data and "guild_id" in data and not session.intents & MESSAGE_CONTENT
            is_hidden = is_restricted and session.user not in [data["author"], *data["mentions"]]
            session.dispatch(kind, data | {"content": ""} if is_hidden else data)

    def broadcast(self, frame):
        for session in self.sessions.values():
            if session.outbox:
                session.outbox.put_nowait(frame)

    async def serve(self, socket, query, *, is_resume_url):
        if dict(query) != {"v": "10", "encoding": "json"}:
            return await socket.close(code=4012)
        outbox = asyncio.Queue()
        outbox.put_nowait({"op": 10, "d": {"heartbeat_interval": self.interval}})
        writer_task = asyncio.create_task(_write_frames(socket, outbox))
        try:
            while (message := await socket.receive()).type is WSMsgType.TEXT:
                self.received.append(frame := message.json())
                if code := 4002 if len(message.data) > 4096 else self._handle_frame(frame, outbox, is_resume_url):
                    await socket.close(code=code)
            if message.type is WSMsgType.CLOSE and message.data in (1000, 1001):
                self.sessions = {id: session for id, session in self.sessions.items() if session.outbox is not outbox}
        finally:
            writer_task.cancel()
            for session in self.sessions.values():
                if session.outbox is outbox:
                    session.outbox = None

    def _handle_frame(self, frame, outbox, is_resume_url):
        """Return a close code if the frame is rejected."""
        op, data = frame["op"], frame["d"]
        if op == 1:
            return outbox.put_nowait({"op": 11}) if self.acks_heartbeats else None
        if op not in (2, 6):
            return 4001
        if (user := self._server.bots.get(data["token"])) is None:
            return 4004
        if op == 2:
            return self._identify(user, data, outbox)
        if (session := self.sessions.get(data["session_id"])) is None or not is_resume_url:
            return outbox.put_nowait({"op": 9, "d": False})
        if data["seq"] > len(session.frames):
            return 4007
        for missed_frame in session.frames[data["seq"] :]:
            outbox.put_nowait(missed_frame)
        session.outbox = outbox
        return session.dispatch("RESUMED", {})

    def _identify(self, user, data, outbox):
        self.remaining -= 1
        if data["intents"] & MESSAGE_CONTENT and not self._server.has_content_intent:
            return 4014
        session = self.sessions[id := token_hex(8)] = Session(user, data["intents"], outbox=outbox)
        resume_url = f"ws://127.0.0.1:{self._server.port}/resume"
        return session.dispatch("READY", {"v": 10, "user": user, "session_id": id, "resume_gateway_url": resume_url})


async def _write_frames(socket, outbox):
    while True:
        frame = await outbox.get()
        try:
            await socket.send_json(frame)
        except ConnectionError:
            return
