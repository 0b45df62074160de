"""The engine's side of a receive context: the steps of one event, run when the caller asks and under no lease."""

from ...domain.event import Event
from ...domain.inbound import commands, filters, questions
from ...domain.inbound.events import DropReason, Handled
from ...domain.inbound.incoming import Incoming
from ...domain.inbound.state import Inbound
from ...store.subscriptions import Subscription
from ..queue.job_context import JobContext
from .handler_context import HandlerContext
from .handler_runner import HandlerRunner
from .handler_supervisor import Handler
from .ingestion import EventIngestor, RoutingDecision

CLOCK_CHECK_SECONDS = 5.0
"""A deadline is in wall time, which can step during a wait."""


class ManualDispatch:
    def __init__(self, ingestor: EventIngestor, runner: HandlerRunner, account: str, event: Incoming) -> None:
        self.id = ingestor.derive_event_id(account, event)
        self.event = event
        self._ingestor = ingestor
        self._runner = runner
        self._supervisor = runner.supervisor
        self._account = account
        self._decision: RoutingDecision | None = None

    async def resolve(self) -> RoutingDecision:
        self._decision = self._decision or await self._ingestor.resolve(self._account, self.event)
        return self._decision

    async def record(self, owner_worker_id: str) -> tuple[Inbound | None, bool]:
        """Return the event's state, and whether this call recorded it."""
        return await self._ingestor.record(await self.resolve(), owner_worker_id)

    async def get_drop_reason(self, state: Inbound) -> DropReason | None:
        # A receive context handles one event, so no other item of its album can supply the mention.
        is_unmentioned = filters.lacks_mention(state.envelope.incoming, self._runner.policy.options)
        return await self._runner.get_drop_reason(state) or ("not_mentioned" if is_unmentioned else None)

    async def run_handler(self, state: Inbound, handler: Handler) -> tuple[Inbound, bool]:
        """Return the new state, and whether `handler` returned. Only a failure is recorded: the caller commits."""
        job = JobContext()
        while not isinstance(context := await self._runner.start_attempt(state, [], job), HandlerContext):
            state = context
        self._supervisor.start_task(context, handler)
        while (outcome := await self._supervisor.wait_for_outcome(context, job)) is None:
            try:
                context.resume(await _wait_for_answer(context))
            except BaseException:
                await self._supervisor.stop_task(context)
                raise
        if isinstance(outcome, Handled):
            return context.state, True
        return await self._supervisor.record_outcome(context, outcome), False

    def create_failure_event(self, state: Inbound, error: str) -> Event:
        return self._supervisor.create_failure_event(state, error)


async def _wait_for_answer(context: HandlerContext) -> Inbound:
    """A reserved event is in no queue, so its caller waits in place of the scheduler."""
    while (deadline := context.state.wait_deadline) is not None:
        timeout = min(max(0.0, deadline - context.store.runtime.now()), CLOCK_CHECK_SECONDS)
        context.update_state(await context.store.wait(Subscription(context.state, None), timeout))
        await context.record(questions.expire_questions)
    return await context.record(commands.end_wait)
