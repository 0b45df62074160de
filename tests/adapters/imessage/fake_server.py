"""A fake `imsg rpc` subprocess and its Messages database."""

from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

from tests.support.rpc_child import FakeRpcSubprocess, RpcErrorResponse, write_frame

OWN_HANDLE, PERSON = "me@example.com", "+15550100101"
CHAT, SELF_CHAT = f"iMessage;-;{PERSON}", f"iMessage;-;{OWN_HANDLE}"
DUPLICATE_GUID_ERROR = {"disposition": "not_started", "retry_safe": True, "detail": "the GUID is taken"}


class FakeImsg(FakeRpcSubprocess):
    def __init__(self, *, bridge=False, returns_ids=True):
        super().__init__()
        self.rows, self.files, self.bridge, self.returns_ids = [], {}, bridge, returns_ids
        self.reactions, self.includes_reactions = {}, False

    def add(self, text, chat=CHAT, **fields):
        row = {
            "id": len(self.rows) + 1,
            "guid": str(uuid4()).upper(),
            "chat_id": 1,
            "chat_guid": chat,
            "sender": chat.split(";")[2],
            "destination_caller_id": OWN_HANDLE,
            "is_from_me": False,
            "text": text,
            "created_at": datetime.now(UTC).isoformat(),
        } | fields
        self.rows.append(row)
        if self.includes_reactions or not row.get("is_reaction"):
            self.notify("message", {"subscription": 1, "message": row})
        return row

    def list_sent_rows(self):
        return [row for row in self.rows if row["is_from_me"]]

    rewrites_guids = False

    def send(self, connection, to=None, service=None, chat_guid=None, text="", file=None, **guid):
        if bool(to) == bool(chat_guid) or not (text or file) or set(guid) - {"guid"}:
            raise RpcErrorResponse(-32602, "Invalid params")
        row = self.add(text, chat_guid or f"iMessage;-;{to}", is_from_me=True, **guid)
        self.files[row["guid"]] = file and Path(file).read_bytes()
        return {"ok": True} | ({"id": row["id"], "guid": row["guid"]} if self.returns_ids else {})

    def send_tracked(self, connection, attempt_id, text, **chat):
        if not self.bridge:
            raise RpcErrorResponse(-32602, "Invalid params")
        if any(row["guid"] == attempt_id.upper() for row in self.rows):
            raise RpcErrorResponse(-32603, data=DUPLICATE_GUID_ERROR)
        guid = {} if self.rewrites_guids else {"guid": attempt_id.upper()}
        return self.send(connection, text=text, **guid, **chat) | {"guid": attempt_id.upper()}

    def tapback(self, connection, message_guid, reaction, remove=False, chat_identifier=None, chat_guid=None):
        chat = chat_guid or f"iMessage;-;{chat_identifier}"
        if not self.bridge or (message_guid, chat) not in [(row["guid"], row["chat_guid"]) for row in self.rows]:
            raise RpcErrorResponse(-32602, "Invalid params")
        self.reactions[message_guid] = [] if remove else [reaction]
        return {"ok": True, "reaction": reaction}

    def send_status(self, connection, guid):
        if any(row["guid"] == guid.upper() for row in self.rows):
            return {"guid": guid.upper(), "send_state": "sent", "status_fields": {}}
        return {"guid": guid, "send_state": "pending", "status_fields": None}

    def subscribe(self, connection, since_rowid=0, attachments=False, include_reactions=False):
        self.watchers.add(connection)
        self.includes_reactions = include_reactions
        for row in self.rows[max(since_rowid, 0) :] if since_rowid else ():
            write_frame(connection, {"method": "message", "params": {"subscription": 1, "message": row}})
        return {"subscription": 1}

    methods = {
        "send": send,
        "send.tracked": send_tracked,
        "tapback": tapback,
        "message.send_status": send_status,
        "watch.subscribe": subscribe,
        "status": lambda self, _: {"methods": ["send", *["send.tracked"] * self.bridge]},
        "chats.list": lambda self, _, limit: {"chats": [{"id": 1}] if self.rows else []},
        "messages.history": lambda self, _, chat_id, limit: {"messages": self.rows[::-1][:limit]},
    }
