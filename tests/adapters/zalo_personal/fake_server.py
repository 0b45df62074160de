"""A fake sidecar subprocess."""

import json
import time
from base64 import b64decode

from tests.support.rpc_child import FakeRpcSubprocess, RpcErrorResponse

COOKIE, IMEI, PERSON = "only-zalo-knows", "imei-of-the-bot", "200"
CREDENTIALS = json.dumps({"imei": IMEI, "userAgent": "browser", "cookie": [{"key": "zpw_sek", "value": COOKIE}]})


def build_message_data(id, content, **fields):
    now = str(int(time.time() * 1000))
    defaults = {"cliMsgId": now, "msgType": "webchat", "uidFrom": PERSON, "ts": now}
    return {"msgId": id, "content": content} | defaults | fields


class FakeSidecar(FakeRpcSubprocess):
    def __init__(self):
        super().__init__()
        self.sent, self.message_count = [], 0

    def say(self, text, own=False):
        self.message_count += 1
        data = build_message_data(f"9{self.message_count}", text)
        self.notify("message", {"group": False, "threadId": PERSON, "isSelf": own, "data": data})

    def login(self, connection, imei, userAgent, cookie):
        if cookie[0]["value"] != COOKIE:
            raise RpcErrorResponse(1)
        return {"id": "100"}

    def send(self, connection, threadId, group, text="", styles=(), mentions=(), quote=None, file=None):
        if bool(text) == bool(file) or len(text.encode("utf-16-le")) > 4000:
            raise RpcErrorResponse(-32602)
        self.sent.append((text, id := str(len(self.sent) + 1), file and b64decode(file["content"]), quote, mentions))
        return {"id": id}

    methods = {
        "login": login,
        "send": send,
        "ping": lambda self, _: {},
        "listen": lambda self, connection: self.watchers.add(connection),
    }
