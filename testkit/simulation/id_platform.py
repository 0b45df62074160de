"""A platform like Telegram: no idempotency key and no history, but increasing message ids and a probe.

Its adapter reconciles with the production `IdSearcher`. `id_invariants` has the checks that are specific to it.
"""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...adapters import Call, Verdict
from ...adapters.call import KnownId
from ...adapters.qa import PostedMessage, Update
from ...adapters.support.id_search import IdSearcher, Presence, QuotedMessage
from ...domain.receipt import ReceiptPart
from .environment import EPOCH, SimulationEnvironment
from .fake_platform import TIMEOUT_SECONDS, FakePlatform, SimulatedAdapter

SETTINGS = {"reconcile": True, "probes_ids": True, "idempotency_window": 0, "native_stream": False, "max_checks": 5}
GROUP = "#team"
GROUP_FIRST_ID = 10_000
"""The group has its own sequence. `QAPlatform` needs ids that are unique across chats, so the two do not overlap."""


class Placeholder(NamedTuple):
    call: Call
    requested_at: int
    """The head of the log when its request was made."""


class IdPlatform(FakePlatform):
    chats: tuple[str, ...] = ("ada", "bob", GROUP)

    def __init__(self, env: SimulationEnvironment, name: str, settings: dict[str, Any]) -> None:
        live = "partial" if settings["live"] == "native" else settings["live"]
        super().__init__(env, name, settings | SETTINGS | {"live": live})
        self.placeholders: dict[str, Placeholder] = {}
        """Those that are in a chat, by id. A placeholder is not among `effects` or `shown()`."""
        self.other_program_ids: set[str] = set()
        self.unprobeable_chats: set[str] = set()
        """The probe reports every id of these chats as absent."""
        self.first_faults: dict[str, str] = {}
        """By method, the fault of its next request."""
        self.failed_request_counts: Counter[str] = Counter()
        """By message id, the requests of its checks that failed or timed out."""
        self.on_placeholder: Callable[[Call], None] = lambda call: None
        self.on_forbidden_change: Callable[[str], None] = lambda description: None
        self._id_rng = env.create_rng(f"ids {name}")
        self._last_ids = {False: 0, True: GROUP_FIRST_ID}
        self._unlisted_messages: dict[str, PostedMessage] = {}
        """The placeholders and the other program's messages."""
        self._chats_by_user_message: dict[str, str] = {}

    def create_adapter(self) -> SimulatedAdapter:
        return IdAdapter(self)

    def post(self, message: PostedMessage, window: float) -> PostedMessage:
        return self._append(replace(message, id=self._issue_id(message.chat), at=self._now()))

    def say(self, chat: str, text: str = "", *, sender: str | None = None, **fields: Any) -> Update:
        if "message" not in fields:
            fields["message"] = id = self._issue_id(chat)
            self._chats_by_user_message[id] = chat
        return super().say(chat, text, sender=sender, **fields)

    def change(self, id: str | None, **fields: object) -> PostedMessage:
        if id in self.other_program_ids:
            self.on_forbidden_change(f"the other program's message {id} is edited or deleted")
        return super().change(id, **fields)

    def list_other_program_messages(self, chat: str) -> list[PostedMessage]:
        return [self._unlisted_messages[id] for id in self.other_program_ids if self._find_own_message(chat, id)]

    async def run_other_program(self, seconds: float) -> None:
        """Post under the engine's account for `seconds`, without its ledger."""
        rng, end = self.env.create_rng(f"other program {self.name}"), self.env.now + seconds
        while self.env.now < end:
            self.post_as_other_program(rng.choice(self.chats))
            await asyncio.sleep(rng.expovariate(1.5))

    def post_as_other_program(self, chat: str) -> None:
        self.other_program_ids.add(self._post_unlisted(chat, "the backup has finished"))

    def probe_id(self, chat: str, id: str) -> Presence:
        if chat in self.unprobeable_chats:
            return "absent"
        if self._find_own_message(chat, id):
            return "own"
        return "foreign" if self._chats_by_user_message.get(id) == chat else "absent"

    def post_placeholder(
        self, placeholder: Placeholder, text: str, reply_to: int | None
    ) -> tuple[int, QuotedMessage | None]:
        chat = placeholder.call.target.id
        self.placeholders[id := self._post_unlisted(chat, text)] = placeholder
        if reply_to is None:
            return int(id), None
        if (parent := self._find_own_message(chat, str(reply_to))) is None:
            return int(id), QuotedMessage(ReceiptPart(str(reply_to)))
        receipt = ReceiptPart(parent.id, parent.thread, parent.reply_to)
        # As on Telegram, dates are whole seconds.
        return int(id), QuotedMessage(receipt, parent.text, int(EPOCH + self.env.now) - int(parent.at))

    def delete_placeholder(self, chat: str, id: str) -> None:
        if self._find_own_message(chat, id) is None:
            return
        if self.placeholders.pop(id, None) is None:
            self.on_forbidden_change(f"a search deletes {chat}/{id}, which is not a placeholder")
            return
        del self._unlisted_messages[id]
        self.env.add_trace(self.name, f"removes {chat}/{id}")

    def skip_ids(self, chat: str, count: int) -> None:
        self._last_ids[chat == GROUP] += count

    def _choose_fault(self, method: str) -> str:
        return self.first_faults.pop(method, None) or super()._choose_fault(method)

    def _issue_id(self, chat: str) -> str:
        self.skip_ids(chat, self._id_rng.choice((1, 1, 1, 1, 2, 3)))
        return str(self._last_ids[chat == GROUP])

    def _post_unlisted(self, chat: str, text: str) -> str:
        id = self._issue_id(chat)
        self._unlisted_messages[id] = PostedMessage(chat, text, id=id, at=self._now())
        self.env.add_trace(self.name, f"posts {chat}/{id} {text!r}")
        return id

    def _find_own_message(self, chat: str, id: str) -> PostedMessage | None:
        message = self._messages.get(id) or self._unlisted_messages.get(id)
        return message if message is not None and message.chat == chat and not message.deleted else None


class IdAdapter(SimulatedAdapter):
    def __init__(self, platform: IdPlatform) -> None:
        super().__init__(platform)
        self._create_probe = partial(SimulatedIdProbe, platform)
        self._searcher = IdSearcher()

    async def reconcile(self, call: Call) -> Verdict:
        return await self._searcher.reconcile(call, self._create_probe(call))


class SimulatedIdProbe:
    is_reported_as_own = is_posted_promptly = True

    def __init__(self, platform: IdPlatform, call: Call) -> None:
        self.thread = call.thread
        self._platform, self._call, self._chat = platform, call, call.target.id

    def get_sequence_number(self, known_id: KnownId) -> int | None:
        platform_id = known_id.part.platform_id or ""
        is_same_sequence = (known_id.chat == GROUP) == (self._chat == GROUP)
        return int(platform_id) if is_same_sequence and platform_id.isdecimal() else None

    def has_unit_content(self, message: QuotedMessage) -> bool:
        return message.text == self._call.unit.text

    async def probe(self, message_id: int) -> Presence | None:
        if self._platform.first_faults.get("probe_id") == "unrecognised":
            del self._platform.first_faults["probe_id"]
            self._platform.failed_request_counts[self._call.message_id] += 1
            return None
        return await self._request("probe_id", partial(self._platform.probe_id, self._chat, str(message_id)))

    async def post_placeholder(self, text: str, reply_to: int | None) -> tuple[int, QuotedMessage | None]:
        self._platform.on_placeholder(self._call)
        placeholder = Placeholder(self._call, self._platform.env.log.head)
        post = partial(self._platform.post_placeholder, placeholder, text, reply_to)
        return await self._request("post_placeholder", post, self._call)

    async def delete(self, message_id: int) -> None:
        delete = partial(self._platform.delete_placeholder, self._chat, str(message_id))
        await self._request("delete_placeholder", delete)

    async def _request[T](self, method: str, effect: Callable[[], T], call: Call | None = None) -> T:
        """As on Telegram, only a request with the `call` is bound by its deadline and counts as written."""

        async def perform() -> T:
            return effect()

        call = call or dataclasses.replace(self._call, deadline=self._platform.env.now + TIMEOUT_SECONDS)
        try:
            return await self._platform.request(method, call, perform)
        except BaseException:
            self._platform.failed_request_counts[call.message_id] += 1
            raise
