"""The outbound workload. Every word in it is unique, so that a duplicate in a chat is detectable."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from random import Random
from typing import Any, NamedTuple

from ...domain.outbound.result import SendResult
from ...messages import Messages
from ...messages.attachments import File
from ...messages.live.message import LiveMessage
from .fake_platform import SECRET

TEXT_LIMIT = 48
SEND_TIMEOUT_SECONDS = 3.0
STREAM_ENDINGS = ("final", "final", "final", "final", "fresh", "error", "cancel", "raise", "silent")


class InjectedError(Exception):
    """An error in the application's code. Its text has the credential, to test redaction."""

    def __str__(self) -> str:
        return f"injected error with {SECRET}"


class AcceptedSend(NamedTuple):
    """A result that a caller received, and the text that the ledger must therefore have."""

    result: SendResult
    text: str


def create_text(name: str, part_count: int) -> str:
    """Return `part_count` paragraphs, each of which fills one platform message."""
    return "\n\n".join(f"**{name}p{index}** and some filling" for index in range(part_count))


async def write_live(live: LiveMessage, name: str, rng: Random) -> None:
    if rng.random() < 0.25:
        await live.progress("thinking")
        await asyncio.sleep(0.3)
    for index in range(rng.randint(1, 6)):
        await live.append(f"{name}w{index}_word" + ("\n\n" if index % 2 else " "))
        await asyncio.sleep(rng.choice((0, 0.12, 0.3, 0.4)))


class Sender:
    """One job. A rerun sends the same content, as a real program would, but its failures are drawn again."""

    def __init__(self, name: str, to: str, rng: Random, accepted_sends: list[AcceptedSend]) -> None:
        self._name = name
        self._to = to
        self._failure_rng = rng
        self._seed = rng.random()
        self._accepted_sends = accepted_sends
        non_streaming = (self._send, self._send, self._enqueue, self._revise, self._send_in_context)
        self._operation = rng.choice((*non_streaming, self._stream, self._stream))

    async def __call__(self, messages: Messages) -> None:
        with suppress(InjectedError):
            await self._operation(messages, Random(self._seed))

    def _create_content(self, rng: Random) -> tuple[str, dict[str, Any]]:
        options: dict[str, Any] = {"key": self._name}
        for name, value, probability in (
            ("atomicity", "best_effort_parts", 0.3),
            ("expire_after", 1.5, 0.15),
            ("anchored", True, 0.1),
            ("attachments", [File("https://example.com/a.png", kind="image")], 0.1),
        ):
            if rng.random() < probability:
                options[name] = value
        return create_text(self._name, rng.choice((1, 1, 2, 2, 3))), options

    async def _send(self, messages: Messages, rng: Random) -> None:
        text, options = self._create_content(rng)
        result = await messages.send(self._to, text, timeout=SEND_TIMEOUT_SECONDS, **options)
        self._accepted_sends.append(AcceptedSend(result, text))

    async def _enqueue(self, messages: Messages, rng: Random) -> None:
        text, options = self._create_content(rng)
        if rng.random() < 0.6:
            options["send_at"] = timedelta(seconds=rng.uniform(0.1, 2))
        self._accepted_sends.append(AcceptedSend(await messages.enqueue(self._to, text, **options), text))

    async def _revise(self, messages: Messages, rng: Random) -> None:
        first = await messages.send(self._to, create_text(self._name, rng.randint(1, 2)), key=self._name, timeout=1)
        for name in (f"{self._name}e1", f"{self._name}e2"):
            text = create_text(name, rng.randint(1, 2))
            self._accepted_sends.append(AcceptedSend(await messages.edit(first, text, key=name, timeout=0.5), text))
        if rng.random() < 0.3:
            await messages.delete(first, key=f"{self._name}d", timeout=0)

    async def _send_in_context(self, messages: Messages, rng: Random) -> None:
        text, options = self._create_content(rng)
        if rng.random() < 0.2:
            options["send_at"] = timedelta(seconds=rng.uniform(0.1, 2))
        async with messages.send_context(self._to, text, **options) as context:
            self._accepted_sends.append(AcceptedSend(context.result, text))
            if rng.random() < 0.4:
                await context.preview_update("working")
                await asyncio.sleep(rng.choice((0, 0.5)))
            if rng.random() < 0.5:
                await context.render()
            match rng.choice(("send", "send", "send", "send", "commit", "fail", "cancel", "raise", "leave")):
                case "send":
                    await context.send(timeout=rng.choice((0, 0.02, 0.3, SEND_TIMEOUT_SECONDS)))
                    await asyncio.sleep(rng.choice((0, 0, 0.05, 1)))
                case "commit":
                    await context.commit(timeout=SEND_TIMEOUT_SECONDS)
                case "fail":
                    await context.fail(f"gave up on {SECRET}")
                case "cancel":
                    await context.cancel()
                case "raise":
                    raise InjectedError

    async def _stream(self, messages: Messages, rng: Random) -> None:
        for _ in range(2):
            with suppress(InjectedError):
                async with messages.live(self._to, key=self._name) as live:
                    if self._failure_rng.random() < 0.1:
                        raise InjectedError
                    await write_live(live, self._name, Random(self._seed))
                    await self._end_stream(live)
                return

    async def _end_stream(self, live: LiveMessage) -> None:
        match self._failure_rng.choice(STREAM_ENDINGS):
            case "final" | "fresh" as ending:
                await live.finish(fresh=ending == "fresh", timeout=SEND_TIMEOUT_SECONDS)
            case "error":
                await live.finish(f"{self._name}oops", error=True, timeout=SEND_TIMEOUT_SECONDS)
            case "silent":
                await live.finish("NO_REPLY", timeout=SEND_TIMEOUT_SECONDS)
            case "cancel":
                await live.cancel()
            case "raise":
                raise InjectedError
