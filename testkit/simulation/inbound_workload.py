"""The inbound workload: users who write to the bot, the bot's handler, and delivery reports."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from ...adapters.qa import Update
from ...domain.errors import SendledgerError
from ...domain.inbound.incoming import Incoming
from ...domain.outbound.delivery_reports import Report
from ...messages import Messages
from ...messages.inbound.message import InboundMessage
from .agent_workload import Agent
from .environment import SimulationEnvironment
from .fake_platform import Effect, FakePlatform
from .fault_injector import call_after_events
from .outbound_workload import SEND_TIMEOUT_SECONDS, AcceptedSend, InjectedError, create_text, write_live
from .worker_pool import WorkerPool

BEHAVIOURS = ("reply", "twice", "vary", "stream", "stream", "ask", "ask", "fail", "fail_once", "hang", "nack", "leak")
WORKING_REACTION = "👀"


class Bot:
    """An update's text is a unique name and a behaviour, which selects what the handler does."""

    def __init__(self, env: SimulationEnvironment, accepted_sends: list[AcceptedSend]) -> None:
        self.agent = Agent(env)
        self.scripted_handler: Callable[[InboundMessage], Awaitable[None]] | None = None
        self.adds_reactions = False
        self._env = env
        self._accepted_sends = accepted_sends
        self._failure_rng = env.create_rng("bot")

    async def handle(self, inbound: InboundMessage) -> None:
        name, _, behaviour = inbound.event.body.text.partition(" ")
        if behaviour == "scripted" and self.scripted_handler is not None:
            await self.scripted_handler(inbound)
            return
        rng = self._env.create_rng(name)
        if acks_first := rng.random() < 0.3:
            await inbound.ack()
        if rng.random() < 0.15:
            await inbound.progress("thinking")
            await asyncio.sleep(0.3)
        if self.adds_reactions and self._env.create_rng(f"{name} reaction").random() < 0.5:
            await inbound.add_reaction("👍", timeout=0)
        await self._run_behaviour(inbound, name, behaviour, rng)
        # An event without a cursor can stay unacked, because it does not block later ones.
        if not acks_first and not inbound.event.event_id.startswith("direct"):
            await inbound.ack()

    async def _run_behaviour(self, inbound: InboundMessage, name: str, behaviour: str, rng: Random) -> None:
        match behaviour:
            case "reply" | "twice":
                for index in range(1 + (behaviour == "twice")):
                    text = create_text(f"{name}r{index}", rng.randint(1, 2))
                    result = await inbound.reply(text, timeout=SEND_TIMEOUT_SECONDS)
                    self._accepted_sends.append(AcceptedSend(result, text))
            case "vary":
                await inbound.reply(f"{name}r{inbound.attempt}", timeout=0)
                if inbound.attempt == 1:
                    raise InjectedError
            case "stream":
                async with inbound.live() as live:
                    await write_live(live, name, rng)
                    if self._failure_rng.random() < 0.25:
                        raise InjectedError
                    await live.finish(timeout=SEND_TIMEOUT_SECONDS)
            case "ask":
                questions = [inbound.ask(f"{name}q{index}?", timeout=1.5) for index in range(rng.choice((1, 1, 2)))]
                await asyncio.gather(*questions)
                await inbound.reply(f"{name}r", timeout=0)
            case "agent":
                await self.agent.handle(inbound, name)
            case "leak":
                await self._leave_background_tasks(inbound, name, rng)
            case "hang" if inbound.attempt == 1:
                await asyncio.Event().wait()
            case "nack" if inbound.attempt == 1:
                await inbound.nack(InjectedError())
            case "fail" | "fail_once" if behaviour == "fail" or inbound.attempt == 1:
                raise InjectedError

    async def _leave_background_tasks(self, inbound: InboundMessage, name: str, rng: Random) -> None:
        """Start tasks that outlive the handler and repeat its named reply with different text."""

        async def reply_again() -> None:
            with suppress(SendledgerError):
                await inbound.reply(f"{name}r once more", name="only", timeout=0)

        await inbound.reply(f"{name}r", name="only", timeout=0)
        process = self._env.current_process
        for count in self._failure_rng.sample(range(1, 9), 3):
            call_after_events(self._env, inbound.id, count, lambda: process.create_task(reply_again()))
        if rng.random() < 0.5:
            question_task = asyncio.ensure_future(inbound.ask(f"{name}q?", timeout=1))
            question_task.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.sleep(0.1)
        if rng.random() < 0.7:
            raise InjectedError


@dataclass
class User:
    platform: FakePlatform
    pool: WorkerPool
    name: str
    chat: str
    rng: Random

    async def run(self) -> None:
        rng, platform, text = self.rng, self.platform, f"{self.name} {self.rng.choice(BEHAVIOURS)}"
        platform.env.add_trace(platform.name, f"{self.chat} says {text!r}")
        if rng.random() < 0.25:
            update = Update(f"direct-{self.name}", self.chat, self.chat, text=text)
            await self.pool.run(partial(self._receive_manually, update), max_attempts=2)
        else:
            platform.updates.append(update := platform.say(self.chat, text, bot=rng.random() < 0.05))
        for _ in range(rng.randint(0, 3)):
            await asyncio.sleep(rng.choice((0.01, 0.15, 0.7)))
            if update in platform.updates and rng.random() < 0.3:
                platform.redeliver(update)
            else:
                await self.pool.run(partial(self._receive_duplicate, update))
            for shown in platform.shown(self.chat):
                if shown.buttons and f"{self.name}q" in shown.text:
                    platform.updates.append(platform.press(shown, rng.choice(("Yes", "No"))))

    async def _receive_manually(self, update: Update, messages: Messages) -> None:
        async with messages.receive_context(self.platform.name, update.raw) as context:
            await context.record()
            if self.rng.random() < 0.3:
                await context.nack(InjectedError())
            if self.rng.random() < 0.8:
                await context.dispatch()

    async def _receive_duplicate(self, update: Update, messages: Messages) -> None:
        async with messages.receive_context(self.platform.name, update.raw) as context:
            await (context.ack() if self.rng.random() < 0.3 else context.nack(InjectedError()))


async def receive_report(platform: FakePlatform, effect: Effect, messages: Messages) -> None:
    report = Report("delivered", effect.after.id, effect.call.key)
    incoming = Incoming(f"report-{effect.after.id}", "other", effect.call.target, report=report)
    await messages.receive(platform.name, incoming)


def enable_delivery_reports(env: SimulationEnvironment, platforms: Sequence[FakePlatform], pool: WorkerPool) -> None:
    """On some seeds, follow each post with a report, which may arrive before the post's response."""
    rng = env.create_rng("reports")

    def schedule_report(platform: FakePlatform, effect: Effect) -> None:
        if effect.before is None and not effect.call.is_preview:
            job = partial(receive_report, platform, effect)
            env.external.call_later(rng.choice((0, 0.05, 0.3)), lambda: env.external.create_task(pool.run(job)))

    if rng.random() < 0.15:
        for platform in platforms:
            platform.on_effect.append(schedule_report)
