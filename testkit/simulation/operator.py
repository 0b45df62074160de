"""An operator in a separate process. It intervenes at random times, but reports the chat's contents correctly."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ...domain.batch import get_unit_key
from ...domain.errors import SendledgerError
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from .agent_workload import Turn
from .committed_log import CommittedEvent
from .environment import SimulationEnvironment
from .fake_platform import FakePlatform, extract_words
from .fault_injector import choose_rate


class Operator:
    def __init__(
        self, env: SimulationEnvironment, platforms: Sequence[FakePlatform], turns: Mapping[str, Turn] = frozendict()
    ) -> None:
        self.resend_counts: Counter[str] = Counter()
        self._env = env
        self._turns = turns
        self._platforms = {platform.name: platform for platform in platforms}
        self.start_process()
        self._rng = rng = env.create_rng("operator")
        self.intervention_probability = 0.0
        self._should_rebuild = rng.random() < 0.25
        env.log.observers.append(self._on_event)

    def start_process(self) -> None:
        self.process = self._env.spawn("operator", has_exact_timers=True)
        self.admin = self._env.create_messages(self.process, {}).state

    async def run(self) -> None:
        self.intervention_probability = choose_rate(self._rng, 0.7, 0.15, 0.5)
        await asyncio.sleep(self._rng.uniform(1, 4))
        if self._should_rebuild:
            self._env.add_trace(self.process.name, "rebuilds")
            with suppress(SendledgerError):
                # Let the workers run between the copy and the swap.
                await self.admin.rebuild(lambda done_count, total: self._env.scheduler.run(0.3))
        await self.resume()

    async def resume(self) -> None:
        for name in self._platforms:
            with suppress(SendledgerError):
                if (pause := (await self.admin.channel(name)).pause) and pause.reason == "auth":
                    await self.admin.resume(name)

    async def resolve(self, state: Outbound, *, resend: bool = False, omit_id: bool = False) -> None:
        keys = {get_unit_key(state.id, unit) for unit in (state.unit, replace(state.unit, is_restored=False))}
        # After a restore, a message can be rendered again, so another payload may have been posted under the same key.
        words, effects = set(extract_words(state.unit.text)), self._platforms[state.intent.channel].effects
        unit_effects = [effect for effect in effects if effect.call.key in keys]
        posted_ids = [effect.after.id for effect in unit_effects if words <= set(extract_words(effect.after.text))]
        # Of several placeholders, the one that has become the message is the one that a person would name.
        edited_ids = {effect.after.id for effect in effects if effect.call.message_id == state.id and effect.before}
        posted_ids.sort(key=lambda id: id not in edited_ids)
        is_sent = bool(posted_ids) and not resend
        self.resend_counts[state.id] += not is_sent
        # Few operators look up the platform id, but a placeholder cannot be edited without it.
        has_id = is_sent and (state.unit.is_idempotent or (self._rng.random() < 0.3 and not omit_id))
        platform_id = posted_ids[0] if has_id else None
        with suppress(SendledgerError):
            await self.admin.resolve(state.id, sent=is_sent, attempt=state.attempts, platform_id=platform_id)

    async def resolve_step(self, state: Inbound) -> None:
        """Report what the refund service has now. A request that is still in flight makes that a wrong decision."""
        refunds = [refund for turn in self._turns.values() if turn.inbound_id == state.id for refund in turn.refunds]
        with suppress(SendledgerError):
            await self.admin.resolve_step(
                state.id, completed=bool(refunds), result=refunds[0].receipt if refunds else None
            )

    def _on_event(self, event: CommittedEvent) -> None:
        state = self._env.log.outbound.get(event.stream) or self._env.log.inbound.get(event.stream)
        if state is not None and self.intervention_probability:
            needs_operator = state.status in ("unknown_after_send", "failed", "dead_letter")
            if self._rng.random() < self.intervention_probability / (1 if needs_operator else 12):
                self.process.create_task(self._intervene(event.stream))

    async def _intervene(self, id: str) -> None:
        await asyncio.sleep(self._rng.choice((0, 0, 0.2)))
        state = self._env.log.outbound.get(id) or self._env.log.inbound[id]
        with suppress(SendledgerError):
            if isinstance(state, Outbound) and state.status == "unknown_after_send" and self._rng.random() < 0.85:
                await self.resolve(state, resend=self._rng.random() < 0.45)
            elif isinstance(state, Inbound) and state.held_step and self._rng.random() < 0.7:
                await self.resolve_step(state)
            elif state.status in ("failed", "dead_letter") and self._rng.random() < 0.6:
                await self.admin.retry(id)
            else:
                await self.admin.cancel(id)
