"""Sends, edits, recovers and deletes test messages in one chat.

Each step runs the engine on a temporary ledger, without handlers or a webhook server. It therefore sees none of the
application's messages, receives nothing, and takes none of its workers' leases.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ...adapters import Adapter, Failure, Receipt, ReceiptPart, Verdict
from ...domain.errors import SendledgerError
from ...domain.outbound.result import SendResult, is_finished
from ...domain.outbound.state import Outbound
from ...messages import Messages
from .interceptor import DISCARDED_RESPONSE, Interceptor

type StepName = Literal["send", "edit", "reconcile", "deduplicate", "delete"]
type StepStatus = Literal["ok", "failed", "unsupported", "skipped", "interrupted"]

MAX_ATTEMPTS = 3
POLL_SECONDS = 0.02
RATE_LIMIT_ALLOWANCE_SECONDS = 30.0


class StepResult(NamedTuple):
    step: StepName
    status: StepStatus
    detail: str


class RemainingMessage(NamedTuple):
    text: str
    platform_id: str | None
    confirmed: bool
    """False if its post or its delete has an unknown outcome."""


class _Post(NamedTuple):
    text: str
    part: ReceiptPart | None
    """None if the platform did not confirm the post."""


class _StepFailed(SendledgerError):
    pass


class _StepUnsupported(Exception):
    pass


class SendCheck:
    def __init__(self, adapter: Adapter, address: str) -> None:
        """Raise `InvalidMessage` if `address` is malformed. `adapter` must not be in use by a running engine."""
        self.results: list[StepResult] = []
        self.label = f"sendledger check {token_hex(3)}"
        """The start of each test message."""
        self._adapter, self._address, self._channel = adapter, address, address.partition(":")[0]
        self._target = Messages(channels={self._channel: adapter}).draft(address, self.label).intent.target
        self._capabilities = adapter.capabilities
        self._options = replace(adapter.options, on_unknown="hold", max_attempts=MAX_ATTEMPTS, anchored=False)
        self._posts: list[_Post] = []
        self._unconfirmed_deletes: list[_Post] = []
        self._state: Outbound | None = None
        """The latest state of the current operation."""

    async def run(self, on_result: Callable[[StepResult], object]) -> None:
        """Run every step. If it is cancelled, `results` and `list_remaining` are still complete."""
        steps: dict[StepName, Callable[[Path], Awaitable[str]]] = {
            "send": self._check_send,
            "edit": self._check_edit,
            "reconcile": self._check_lookup,
            "deduplicate": self._check_idempotency_key,
            "delete": self._check_delete,
        }
        cancellation = None
        with TemporaryDirectory(prefix="sendledger-check-") as directory:
            for name, step in steps.items():
                if cancellation is not None:
                    result = StepResult(name, "skipped", "the check was interrupted")
                elif self.results and self.results[0].status != "ok":
                    result = StepResult(name, "skipped", "the send failed")
                else:
                    try:
                        result = StepResult(name, "ok", await step(Path(directory)))
                    except _StepUnsupported as error:
                        result = StepResult(name, "unsupported", str(error))
                    except SendledgerError as error:
                        result = StepResult(name, "failed", self._adapter.secrets.redact(str(error)))
                    except asyncio.CancelledError as error:
                        result, cancellation = StepResult(name, "interrupted", "stopped before its result"), error
                self.results.append(result)
                on_result(result)
        if cancellation is not None:
            raise cancellation

    @property
    def has_passed(self) -> bool:
        return bool(self.results) and all(result.status in ("ok", "unsupported") for result in self.results)

    def list_remaining(self) -> list[RemainingMessage]:
        return [
            RemainingMessage(
                post.text,
                None if post.part is None else post.part.platform_id,
                post.part is not None and post not in self._unconfirmed_deletes,
            )
            for post in self._posts
        ]

    # Steps. Each returns what the platform confirmed.

    async def _check_send(self, directory: Path) -> str:
        state = await self._post(directory / "send.db", "send", Interceptor(self._adapter))
        return f"the platform accepted {_describe_parts(state.parts)}"

    async def _check_edit(self, directory: Path) -> str:
        self._require_revisions("edit")
        posts = [post for post in self._posts if post.part is not None]
        receipt, text = self._create_receipt(posts), f"{self.label}: edited"
        await self._execute(directory / "edit.db", lambda messages: messages.edit(receipt, text, plain=True, timeout=0))
        self._posts = [post._replace(text=text) if post in posts else post for post in self._posts]
        return f"the platform accepted new text for {_describe_parts(receipt.parts)}"

    async def _check_lookup(self, directory: Path) -> str:
        if not self._capabilities.reconcile:
            consequence = "" if self._capabilities.idempotency_window else ", so an interrupted send is held"
            raise _StepUnsupported(f"the channel cannot look a message up{consequence}")
        interceptor = Interceptor(self._adapter, discards_response=True, allows_repeat=False)
        # A search by id starts from an earlier receipt, so this step uses the ledger of the first message.
        state = await self._post(directory / "send.db", "reconcile", interceptor, idempotency_window=0.0)
        found = _require_same_message(state, interceptor, "the lookup found {actual} instead of {expected}")
        return f"with the response discarded, a lookup found {_describe_parts(found or interceptor.discarded)}"

    async def _check_idempotency_key(self, directory: Path) -> str:
        if not self._capabilities.idempotency_window:
            raise _StepUnsupported("the channel has no idempotency key")
        if not self._capabilities.receipt_ids:
            raise _StepUnsupported("the platform returns no message ids, so a duplicate cannot be detected")
        interceptor = Interceptor(self._adapter, discards_response=True)
        state = await self._post(directory / "deduplicate.db", "deduplicate", interceptor, reconcile=False)
        found = _require_same_message(state, interceptor, "the retry posted {actual}, a duplicate of {expected}")
        outcome = f"returned the same {_describe_parts(found)}" if found else "was confirmed as a repeat, without an id"
        return f"with the response discarded, a retry with the same key {outcome}"

    async def _check_delete(self, directory: Path) -> str:
        self._require_revisions("delete")
        deleted: list[ReceiptPart] = []
        errors: list[str] = []
        for index, post in enumerate(list(self._posts)):
            if post.part is None or post.part.platform_id is None:
                continue
            try:
                await self._delete(directory / f"delete-{index}.db", post)
                deleted.append(post.part)
            except SendledgerError as error:
                errors.append(f"{_describe_parts([post.part])}: {error}")
        if errors:
            raise _StepFailed("; ".join(errors))
        return f"the platform accepted the deletion of {_describe_parts(deleted)}"

    def _require_revisions(self, action: Literal["edit", "delete"]) -> None:
        if not getattr(self._capabilities, action):
            raise _StepUnsupported(f"the channel cannot {action} messages")
        if not any(post.part and post.part.platform_id for post in self._posts):
            raise _StepUnsupported("the platform returned no message id")

    # Operations

    def _create_receipt(self, posts: Iterable[_Post]) -> Receipt:
        parts = tuple(post.part for post in posts if post.part is not None)
        return Receipt(token_hex(13), self._channel, self._target, parts, time.time())

    async def _post(self, database: Path, step: StepName, interceptor: Interceptor, **capabilities: object) -> Outbound:
        """Send a test message, and add whatever that posts to `_posts`."""
        text = f"{self.label}: {step}"
        try:
            return await self._execute(
                database,
                lambda messages: messages.send(self._address, text, plain=True, timeout=0),
                interceptor,
                **capabilities,
            )
        finally:
            self._record_posts(text, interceptor)

    def _record_posts(self, text: str, interceptor: Interceptor) -> None:
        state, parts = self._state, interceptor.parts
        is_sent = state is not None and state.status == "sent"
        # An id that only a lookup returned is not trusted if the response contradicts it: it may be another message's.
        if state is not None and is_sent and not parts:
            parts = list(state.parts)
        identified = {part.platform_id: part for part in parts if part.platform_id is not None}
        self._posts += [_Post(text, part) for part in identified.values() or parts[:1]]
        if interceptor.has_unconfirmed_post and not is_sent:
            self._posts.append(_Post(text, None))
        if state is not None and state.check_progress is not None:
            placeholders = state.check_progress.unconfirmed_placeholders
            self._posts += [_Post("the lookup's placeholder", None) for _ in placeholders]

    async def _delete(self, database: Path, post: _Post) -> None:
        try:
            await self._execute(database, lambda messages: messages.delete(self._create_receipt([post]), timeout=0))
        finally:
            if (state := self._state) is not None and state.status in ("sent", "committing"):
                self._posts.remove(post)
            elif state is not None and (state.may_be_posted or state.status == "sending"):
                self._unconfirmed_deletes.append(post)

    async def _execute(
        self,
        database: Path,
        submit: Callable[[Messages], Awaitable[SendResult]],
        interceptor: Interceptor | None = None,
        **capabilities: object,
    ) -> Outbound:
        """Run an engine until the message that `submit` records is sent. `capabilities` override the adapter's."""
        interceptor = interceptor or Interceptor(self._adapter)
        timeout = 2 * self._options.timeout + self._options.settle + RATE_LIMIT_ALLOWANCE_SECONDS
        self._state = None
        with interceptor.install(options=self._options, capabilities=replace(self._capabilities, **capabilities)):
            messages = Messages(f"sqlite:///{database}", {self._channel: self._adapter}, webhooks=None)
            earlier_ids = {summary.id for summary in await messages.state.list()}
            try:
                async with messages:
                    deadline, id = time.monotonic() + timeout, (await submit(messages)).id
                    while not (_has_ended(await messages.state.get(id), interceptor) or time.monotonic() > deadline):
                        await asyncio.sleep(POLL_SECONDS)
            finally:
                # A call in flight can complete during the shutdown, even before `submit` has returned its id.
                for id in {summary.id for summary in await messages.state.list()} - earlier_ids:
                    self._state = await messages.state.get(id)
        assert self._state is not None
        if self._state.status != "sent":
            raise _StepFailed(_describe_failure(self._state, interceptor) or f"no result in {timeout:g} s")
        return self._state


def _has_ended(state: Outbound, interceptor: Interceptor) -> bool:
    """The engine retries an outage, rejected credentials and a rejected lookup for longer than a check should wait."""
    lookup_failure = result if isinstance(result := interceptor.lookup_result, Failure) else None
    failures = filter(None, (state.failure, lookup_failure))
    is_blocked = any(failure.outage or failure.kind in ("auth", "permission") for failure in failures)
    return is_finished(state) or is_blocked


def _describe_failure(state: Outbound, interceptor: Interceptor) -> str | None:
    if interceptor.has_blocked_repeat:
        return f"the lookup missed {_describe_parts(interceptor.discarded)}, so a real recovery would send it twice"
    failure = None if state.failure == DISCARDED_RESPONSE else state.failure
    match interceptor.lookup_result:
        case Failure() as lookup_failure if failure is None:
            return f"the lookup failed with {lookup_failure}"
        case Verdict(detail=detail) if failure is None:
            return f"the lookup did not find {_describe_parts(interceptor.discarded)}: {detail or 'no reason given'}"
    if failure is None and interceptor.discarded and state.is_held:
        return "the idempotency window is shorter than the channel's timeout and settle, so no retry is safe"
    return None if failure is None else str(failure)


def _require_same_message(state: Outbound, interceptor: Interceptor, error_template: str) -> list[ReceiptPart]:
    """Return the recovered parts that have an id. Raise `_StepFailed` if the discarded response has other ids."""
    if not (posted := interceptor.discarded):
        raise _StepFailed("the platform's first response did not arrive, so there is nothing to compare the result to")
    found = [part for part in state.parts if part.index == 0 and part.platform_id is not None]
    posted_ids = {part.platform_id for part in posted} - {None}
    if posted_ids and not {part.platform_id for part in found} <= posted_ids:
        raise _StepFailed(error_template.format(actual=_describe_parts(found), expected=_describe_parts(posted)))
    return found


def _describe_parts(parts: Sequence[ReceiptPart]) -> str:
    ids = [part.platform_id for part in parts if part.platform_id is not None]
    return f"message{'s' * (len(ids) > 1)} {', '.join(ids)}" if ids else "the message, which has no id"
