"""The update queue, and its two transports: polling and a webhook."""

import asyncio
import re
import time
from contextlib import suppress
from itertools import islice, takewhile

import aiohttp
from yarl import URL

from .fields import ApiError, create_bad_request, read_flag, read_integer, read_json_field

OPT_IN = {"chat_member", "message_reaction", "message_reaction_count"}
MESSAGE_KINDS = {"message", "edited_message", "channel_post", "edited_channel_post"}


def get_webhook_queue_id(update):
    """A chat's messages and edits share a queue. Each other update kind has one queue per chat or per user."""
    kind, payload = next(item for item in update.items() if item[0] != "update_id")
    owner = payload.get("chat") or payload.get("from") or {}
    return "message" if kind in MESSAGE_KINDS else kind, owner.get("id")


class Updates:
    def __init__(self):
        self.pending = {}
        """Unconfirmed updates by id, oldest first."""
        self.next_id = 1000
        self.allowed = []
        self.webhook = None
        self.presses = {}
        """The time of each unanswered button click."""
        self.toasts = []
        self._poll = None
        self._webhook_task = None
        self._has_new_update = asyncio.Event()
        self.methods = {
            "getupdates": self.get_updates,
            "setwebhook": self.set_webhook,
            "deletewebhook": self.delete_webhook,
            "getwebhookinfo": self.get_webhook_info,
            "answercallbackquery": self.answer_callback_query,
        }

    def add(self, update):
        """Return the update with its id, or None if its type is not in `allowed`."""
        kind = next(key for key in update if key != "update_id")
        if kind not in self.allowed if self.allowed else kind in OPT_IN:
            return None
        update = {"update_id": self.next_id, **update}
        self.next_id = update["update_id"] + 1
        self.pending[update["update_id"]] = update
        if kind == "callback_query":
            self.presses[update[kind]["id"]] = time.monotonic()
        self._has_new_update.set()
        self._end_poll(None)
        return update

    async def get_updates(self, fields):
        if self.webhook:
            raise ApiError(409, "Conflict: can't use getUpdates method while webhook is active")
        # The poll that is already waiting gets the 409, not the new one.
        self._end_poll("terminated by other getUpdates request; make sure that only one bot instance is running")
        self._set_allowed_updates(fields)
        offset, ids = read_integer(fields, "offset"), self.pending
        for confirmed in list(ids)[:offset] if offset < 0 else list(takewhile(lambda item: item < offset, ids)):
            del self.pending[confirmed]
        if not self.pending and (timeout := min(read_integer(fields, "timeout"), 50)) > 0:
            poll = self._poll = asyncio.get_running_loop().create_future()
            await asyncio.wait([poll], timeout=timeout)
            if poll.done() and poll.result():
                raise ApiError(409, f"Conflict: {poll.result()}")
        return list(islice(self.pending.values(), max(1, min(read_integer(fields, "limit", 100), 100))))

    def set_webhook(self, fields):
        if not fields.get("url"):
            return self.delete_webhook(fields)
        url, secret = URL(fields["url"]), fields.get("secret_token")
        # Like a self-hosted Bot API server, it accepts plain HTTP locally. It only ever connects to loopback.
        is_loopback = url.host == "127.0.0.1"
        if url.scheme != "https" and not is_loopback:
            raise create_bad_request("bad webhook: An HTTPS URL must be provided for webhook")
        if secret and not re.fullmatch(r"[A-Za-z0-9_-]{1,256}", secret):
            raise create_bad_request("secret token contains unallowed characters")
        self.delete_webhook(fields)
        self._end_poll("terminated by setWebhook request")
        self._set_allowed_updates(fields)
        self.webhook = {"url": fields["url"], "secret_token": secret}
        if is_loopback:
            self._webhook_task = asyncio.create_task(self._push(url, secret))
        return True

    def delete_webhook(self, fields):
        self.webhook = None
        if self._webhook_task:
            self._webhook_task.cancel()
        if read_flag(fields, "drop_pending_updates"):
            self.pending.clear()
        return True

    def get_webhook_info(self, fields):
        url = self.webhook["url"] if self.webhook else ""
        info = {"url": url, "has_custom_certificate": False, "pending_update_count": len(self.pending)}
        return info | ({"allowed_updates": self.allowed} if self.allowed else {})

    def answer_callback_query(self, fields):
        if len(fields.get("text", "")) > 200:
            raise create_bad_request("MESSAGE_TOO_LONG")
        clicked_at = self.presses.pop(str(fields.get("callback_query_id")), None)
        if clicked_at is None or time.monotonic() - clicked_at > 150:
            raise create_bad_request("query is too old and response timeout expired or query ID is invalid")
        if fields.get("text"):
            self.toasts.append(fields["text"])
        return True

    async def close(self):
        self._end_poll(None)
        self.delete_webhook({})
        if self._webhook_task:
            await asyncio.wait([self._webhook_task])

    def _set_allowed_updates(self, fields):
        if (allowed := read_json_field(fields, "allowed_updates", list)) is not None:
            self.allowed = allowed

    def _end_poll(self, conflict):
        if self._poll and not self._poll.done():
            self._poll.set_result(conflict)

    async def _push(self, url, secret):
        """Deliver pending updates. As in Telegram's WebhookActor, a failed update blocks the rest of its queue."""
        headers = {"X-Telegram-Bot-Api-Secret-Token": secret} if secret else {}
        async with aiohttp.ClientSession(headers=headers) as session:
            while True:
                self._has_new_update.clear()
                blocked_queues = set()
                for update_id, update in list(self.pending.items()):
                    if (queue_id := get_webhook_queue_id(update)) in blocked_queues:
                        continue
                    with suppress(aiohttp.ClientError, TimeoutError):
                        async with session.post(url, json=update, allow_redirects=False) as response:
                            if 200 <= response.status < 300:
                                self.pending.pop(update_id, None)
                    if update_id in self.pending:
                        blocked_queues.add(queue_id)
                await (asyncio.sleep(0.05) if self.pending else self._has_new_update.wait())
