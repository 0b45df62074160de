"""Runs one verification at a time in the background, for the console and the HTTP API."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiohttp import web

from ...domain.errors import SendledgerError
from ...messages.admin.health import log_unexpected_error
from ...messages.admin.state import State
from ...messages.admin.verification import Checkpoint, Verification
from .middleware import HttpError, to_http_error

MAX_CHECKPOINTS = 10_000


@dataclass
class VerificationRun:
    checkpoints: Sequence[str]
    started_at: float = field(default_factory=time.time)
    progress: float = 0.0
    """From 0 to 1."""
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    result: Verification | None = None
    error: HttpError | None = None


class Verifier:
    def __init__(self, state: State) -> None:
        self.latest: VerificationRun | None = None
        self._state = state
        self._task: asyncio.Task[None] | None = None
        self._is_closing = False

    @property
    def running(self) -> VerificationRun | None:
        return None if self.latest is None or self.latest.finished.is_set() else self.latest

    def start(self, checkpoints: Sequence[str]) -> VerificationRun:
        """Raises `InvalidInput` for a malformed checkpoint, and `HttpError` while another verification is running."""
        if len(checkpoints) > MAX_CHECKPOINTS:
            raise HttpError(422, f"at most {MAX_CHECKPOINTS} checkpoints can be verified, got {len(checkpoints)}")
        for text in checkpoints:
            Checkpoint.parse(text)
        if self.running is not None:
            raise HttpError(429, "another verification is running: repeat the request when it has finished")
        self.latest = VerificationRun(checkpoints)
        self._task = asyncio.create_task(self._verify(self.latest))
        return self.latest

    async def close(self, app: web.Application) -> None:
        """The verification runs in a thread, which stops at its next progress report."""
        self._is_closing = True
        if self._task is not None:
            await self._task

    async def _verify(self, run: VerificationRun) -> None:
        def record_progress(done_count: int, total: int) -> None:
            if self._is_closing:
                raise HttpError(503, "the console stopped before the verification finished")
            run.progress = done_count / max(total, 1)

        try:
            run.result = await self._state.verify(record_progress, checkpoints=run.checkpoints)
        except (HttpError, SendledgerError) as error:
            run.error = to_http_error(error)
        except Exception as error:
            log_unexpected_error("the verification", error)
            run.error = HttpError(500, "internal error: see the server's log")
        finally:
            run.finished.set()


VERIFIER = web.AppKey("verifier", Verifier)
