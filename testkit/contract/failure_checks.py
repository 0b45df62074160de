"""Contract tests of the delivery guarantee and of failure classification."""

from ...adapters import Call, Posted
from ...domain.outbound.result import is_finished
from ...domain.outbound.state import Outbound
from .context import ContractContext, create_unique_text, require

RETRY_AFTER_SECONDS = 40


async def check_crash_after_posting(context: ContractContext) -> None:
    """The chat has one copy. It is `sent` if the platform can confirm that, and otherwise held."""
    text, id = await _crash_during_send(context, posted=True)
    await context.restart(clock_advance=context.late_arrival_seconds)
    await _require_final_state(context, id, text, sent=_can_recover(context), shown=True)


async def check_crash_before_posting(context: ContractContext) -> None:
    text, id = await _crash_during_send(context, posted=False)
    await context.restart(clock_advance=context.late_arrival_seconds)
    await _require_final_state(context, id, text, sent=_can_recover(context), shown=_can_recover(context))


async def check_idempotency_window(context: ContractContext) -> None:
    text, id = await _crash_during_send(context, posted=True)
    await context.restart(reconcile=False)
    await _require_final_state(context, id, text, sent=True, shown=True)


async def check_reconcile_sent(context: ContractContext) -> None:
    text, id = await _crash_during_send(context, posted=True)
    await context.restart(clock_advance=context.late_arrival_seconds, idempotency_window=0.0)
    await _require_final_state(context, id, text, sent=True, shown=True)
    # An idempotency key would hide a wrong `not_sent` from the chat, but only within its window.
    attempts = (await context.messages.state.get(id)).attempts
    require(attempts == 1, "`reconcile` to find the message, with no second attempt", attempts)


async def check_reconcile_not_sent(context: ContractContext) -> None:
    # Post another message, which `reconcile` must not match.
    await context.send(other := create_unique_text())
    text, id = await _crash_during_send(context, posted=False)
    await context.restart(clock_advance=context.late_arrival_seconds, idempotency_window=0.0)
    _require_outcome(await context.wait_for_outcome(id), sent=True)
    await context.require_final_texts(other, text)


async def check_lost_answer(context: ContractContext) -> None:
    await context.send(first := create_unique_text())
    await context.harness.lose_answer()
    id = (await _attempt_send(context, text := create_unique_text())).id
    await context.restart(clock_advance=context.late_arrival_seconds)
    state = await context.wait_for_outcome(id)
    await context.require_final_texts(first, text)
    _require_outcome(state, sent=_can_recover(context))


async def check_unreachable(context: ContractContext) -> None:
    async with context.harness.unreachable():
        state = await _attempt_send(context, text := create_unique_text())
        failure = state.failure
        is_retryable = failure and not failure.is_ambiguous and failure.is_retryable
        require(is_retryable, "a retryable failure with `not_posted`", failure)
    await _require_final_state(context, state.id, text, sent=True, shown=True)


async def check_refusal(context: ContractContext) -> None:
    await context.harness.refuse()
    result = await context.messages.send(context.address, create_unique_text())
    require(result.status == "failed", "a rejected message to fail", result)
    await context.require_final_texts()


async def check_retry_after(context: ContractContext) -> None:
    await context.harness.throttle(RETRY_AFTER_SECONDS)
    state = await _attempt_send(context, text := create_unique_text())
    failure = state.failure
    delay = failure.retry_after if failure and failure.kind == "rate_limit" and failure.not_posted else None
    expectation = f"a `rate_limit` with a wait of {RETRY_AFTER_SECONDS} s"
    require(delay and abs(delay - RETRY_AFTER_SECONDS) < 5, expectation, failure)
    await context.wait_for_texts()
    await context.restart(clock_advance=2 * RETRY_AFTER_SECONDS)
    await _require_final_state(context, state.id, text, sent=True, shown=True)


async def check_secrets(context: ContractContext) -> None:
    """Raise an error that contains the secrets. The database and the log are searched after every test."""

    async def leak_secrets(call: Call) -> Posted:
        raise RuntimeError(" ".join(context.harness.secrets))

    setattr(context.adapter, "send", leak_secrets)  # noqa: B010
    id = (await context.messages.enqueue(context.address, create_unique_text())).id
    await context.wait_for_state(id, "the call to fail", lambda state: state.failure)


async def check_delivery_reports(context: ContractContext) -> None:
    sent = await context.send(text := create_unique_text())
    await context.deliver_webhook(await context.harness.report_delivery((await context.wait_for_texts(text))[0]))
    await context.wait_for_state(sent.id, "a delivery report", lambda state: state.delivery == "delivered")


async def _attempt_send(context: ContractContext, text: str) -> Outbound:
    """Enqueue `text`, and return its state once a call has failed or the message is finished."""
    id = (await context.messages.enqueue(context.address, text)).id
    return await context.wait_for_state(id, "the call to end", lambda state: state.failure or is_finished(state))


async def _crash_during_send(context: ContractContext, *, posted: bool) -> tuple[str, str]:
    text = create_unique_text()
    return text, await context.crash("send", lambda: context.messages.enqueue(context.address, text), posted=posted)


async def _require_final_state(context: ContractContext, id: str, text: str, *, sent: bool, shown: bool) -> None:
    state = await context.wait_for_outcome(id)
    chat = await context.require_final_texts(*[text] * shown)
    _require_outcome(state, sent=sent)
    # A platform may confirm a repeat without an id, but never with another message's.
    if state.receipt and (platform_id := state.receipt.primary_id):
        require(platform_id == chat[0].id, f"the receipt to name {chat[0].id!r}", platform_id)


def _require_outcome(state: Outbound, *, sent: bool) -> None:
    expected = "sent" if sent else "unknown_after_send"
    require(state.status == expected, f"the message to end {expected}", (state.status, state.failure))


def _can_recover(context: ContractContext) -> bool:
    return (
        context.capabilities.reconcile
        or context.capabilities.idempotency_window > context.late_arrival_seconds + context.adapter.options.timeout
    )
