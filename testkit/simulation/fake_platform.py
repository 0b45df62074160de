"""A fake platform behind an unreliable network. It records every request and every change to a chat."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...adapters import Call, PlatformError, Posted, Verdict
from ...adapters.qa import QA, PostedMessage, QAPlatform, Update
from ...adapters.qa.platform import LOST_RESPONSE
from ...domain.batch import Unit, get_unit_key
from ...domain.content import Reaction
from ...domain.failure import Failure
from ...domain.receipt import REACTION_ACTIONS, ReceiptPart
from ...domain.target import Target
from ...domain.value import Json
from .environment import EPOCH, SimulationEnvironment

SECRET = "hunter2-credential"
TIMEOUT_SECONDS, SETTLE_SECONDS = 1.0, 0.5

_WORD_PATTERN = re.compile(r"\b[a-z]\d+\w*")

REJECTIONS = {
    "transient": Failure("transient", f"busy, {SECRET}", not_posted=True),
    "rate_limit": Failure("rate_limit", "slow down", not_posted=True, retry_after=0.4),
    "chat_limit": Failure("rate_limit", "slow down here", not_posted=True, retry_after=0.4, is_chat_scoped=True),
    "auth": Failure("auth", f"{SECRET} is revoked", not_posted=True),
    "permission": Failure("permission", "blocked", not_posted=True),
    "invalid_payload": Failure("invalid_payload", "cannot parse", not_posted=True),
    "outage": Failure("transient", f"cannot connect as {SECRET}", not_posted=True, outage=True),
}
FAULTS = ("late", *REJECTIONS, "moved", "lost_request", "lost_response", "conflict", "adapter_error", "unresolved")


def extract_words(text: str) -> list[str]:
    """Return the workload's words in `text`. Each is unique, so it identifies one part of one message.

    Case is ignored, because the `before_send` hooks change it.
    """
    return [word.lower() for word in _WORD_PATTERN.findall(text)]


class Effect(NamedTuple):
    """One change to a chat."""

    call: Call
    before: PostedMessage | None
    after: PostedMessage
    is_late: bool


class FakePlatform(QAPlatform):
    chats: tuple[str, ...] = ("ada", "bob", "eve")
    """Those that the random workload uses."""

    def __init__(self, env: SimulationEnvironment, name: str, settings: dict[str, Any]) -> None:
        super().__init__(now=lambda: EPOCH + env.now)
        self.env = env
        self.name = name
        self.settings = settings
        self.fault_probabilities: dict[str, float] = {}
        self.scripted_faults: list[str] = []
        """The faults of the next calls. They take precedence over `fault_probabilities`."""
        self.invalid_keys: set[str] = set()
        """The keys of the units that are rejected as invalid on every send."""
        self.down_until = 0.0
        self.in_flight_count = 0
        self.effects: list[Effect] = []
        self.updates: list[Update] = []
        self.on_request: Callable[[FakePlatform, Call], None] = lambda platform, call: None
        self.on_effect: list[Callable[[FakePlatform, Effect], None]] = []
        self.on_confirmed: Callable[[FakePlatform, Update], None] = lambda platform, update: None
        self._rng = env.create_rng(f"platform {name}")
        self._current_request: tuple[Call, bool] | None = None

    def create_adapter(self) -> SimulatedAdapter:
        return SimulatedAdapter(self)

    def repeat_payload_rejections(self) -> None:
        """From now on, reject each unit whose fallback or split was posted, as a platform's parser would."""
        self.invalid_keys = {
            get_unit_key(call.message_id, replace(call.unit, fallback=is_fallback, split_count=split_count))
            for call, *_ in self.effects
            for is_fallback in {False, call.unit.fallback}
            for split_count in range(call.unit.split_count + 1)
            if (is_fallback, split_count) != (call.unit.fallback, call.unit.split_count)
        }

    def poll(self, account: str, cursor: int) -> tuple[int, list[Update | PostedMessage]]:
        if self.env.now < self.down_until:
            raise PlatformError(REJECTIONS["outage"])
        for entry in self._feed[self._confirmed.get(account, 0) : cursor]:
            if isinstance(entry, Update):
                self.on_confirmed(self, entry)
        return super().poll(account, cursor)

    def _apply_entry(self, entry: Any) -> None:
        before = self._messages.get(entry.id) if isinstance(entry, PostedMessage) else None
        super()._apply_entry(entry)
        if isinstance(entry, PostedMessage) and self._current_request is not None:
            verb = "removes" if entry.deleted else "edits" if before else "posts"
            self.env.add_trace(self.name, f"{verb} {entry.chat}/{entry.id} {entry.text!r}")
            self.effects.append(Effect(self._current_request[0], before, entry, self._current_request[1]))
            for observer in self.on_effect:
                observer(self, self.effects[-1])

    async def request[T](self, method: str, call: Call, perform: Callable[[], Awaitable[T]]) -> T:
        """Perform one call. Once it is written, the request continues even if the calling process is killed."""
        env, process = self.env, self.env.current_process
        call.mark_not_written()
        await self._cross_boundary(f"before {method}", call)
        call.mark_written()
        if method in ("send", "edit", "delete", *REACTION_ACTIONS):
            self.on_request(self, call)
        fault = "invalid_payload" if method == "send" and call.key in self.invalid_keys else self._choose_fault(method)
        env.add_trace(process.name, f"{call.message_id} calls {self.name}.{method} for unit {call.unit.index}: {fault}")
        response: asyncio.Future[T] = process.create_future()
        self.in_flight_count += 1
        env.external.create_task(self._serve(call, fault, perform, response))
        with suppress(Exception):
            await response
        await self._cross_boundary(f"after {method}", call, may_suspend=False)
        return response.result()

    async def _cross_boundary(self, name: str, call: Call, *, may_suspend: bool = True) -> None:
        process = self.env.current_process
        if not process.is_dead:
            self.env.faults.on_boundary(process, name, call.message_id)
        if process.is_dead:
            await process.create_future()
        if process.is_frozen and may_suspend:
            await asyncio.sleep(0)

    def _choose_fault(self, method: str) -> str:
        if self.scripted_faults:
            return self.scripted_faults.pop(0)
        if self.env.now < self.down_until:
            return "outage"
        drawn = (name for name, probability in self.fault_probabilities.items() if self._rng.random() < probability)
        fault = next(drawn, "ok")
        affected_methods = {"moved": ("send", "prepare"), "conflict": ("send",), "unresolved": ("reconcile",)}
        return fault if method in affected_methods.get(fault, (method,)) else "ok"

    async def _serve(
        self, call: Call, fault: str, perform: Callable[[], Awaitable[Any]], response: asyncio.Future[Any]
    ) -> None:
        def respond(outcome: object) -> None:
            if isinstance(outcome, Exception) and not response.done():
                response.set_exception(outcome)
            elif not response.done():
                response.set_result(outcome)

        max_delay = call.deadline + SETTLE_SECONDS - 0.01 - self.env.now
        if fault == "late" and self._rng.random() < 0.5:
            respond(PlatformError(LOST_RESPONSE))
        await asyncio.sleep(self._rng.uniform(0.3, 1) * max_delay if fault == "late" else self._rng.random() / 25)
        try:
            outcome = _create_rejection(fault, call.target)
            if outcome is None:
                self._current_request = call, fault == "late" or response.done()
                outcome = await perform()
        except PlatformError as error:
            outcome = error
        finally:
            self._current_request = None
            self.in_flight_count -= 1
        await asyncio.sleep(self._rng.random() / 25)
        respond(_create_response_error(fault) or outcome)


def _create_rejection(fault: str, target: Target) -> Exception | Verdict | None:
    """Return the response to a request that has no effect, or None if it is performed."""
    if fault == "moved":
        return PlatformError(Failure("not_found", "moved", not_posted=True, new_target=target))
    if fault == "unresolved":
        return Verdict("unresolved", detail=f"the search is down for {SECRET}")
    failure = LOST_RESPONSE if fault == "lost_request" else REJECTIONS.get(fault)
    return None if failure is None else PlatformError(failure)


def _create_response_error(fault: str) -> Exception | None:
    """Return the error that replaces the response after the request has taken effect, if any."""
    if fault == "adapter_error":
        return ValueError(f"cannot parse the response for {SECRET}")
    failure = {"lost_response": LOST_RESPONSE, "conflict": Failure("conflict", "already there")}.get(fault)
    return None if failure is None else PlatformError(failure)


class SimulatedAdapter(QA):
    """The QA adapter, with a network between it and its platform."""

    def __init__(self, platform: FakePlatform) -> None:
        super().__init__(
            platform=platform, secrets=[SECRET], timeout=TIMEOUT_SECONDS, settle=SETTLE_SECONDS, **platform.settings
        )
        self._platform = platform

    def compute_fingerprint(self) -> str:
        return self._platform.name

    def needs_preparation(self, unit: Unit) -> bool:
        return self._prepares and unit.action != "delete"

    async def prepare(self, call: Call) -> Json:
        return await self._platform.request("prepare", call, partial(super().prepare, call))

    async def send(self, call: Call) -> Posted:
        return await self._platform.request("send", call, partial(super().send, call))

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        await self._platform.request("edit", call, partial(super().edit, call, subject))

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        await self._platform.request("delete", call, partial(super().delete, call, subject))

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._platform.request("add_reaction", call, partial(super().add_reaction, call, subject, reaction))

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._platform.request("remove_reaction", call, partial(super().remove_reaction, call, subject, reaction))

    async def reconcile(self, call: Call) -> Verdict:
        return await self._platform.request("reconcile", call, partial(super().reconcile, call))

    async def probe(self) -> None:
        if self._platform.env.now < self._platform.down_until:
            raise PlatformError(REJECTIONS["outage"])
