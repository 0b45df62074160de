from typing import assert_type

from sendledger import ListedStatus, State, Status


async def check_filters(state: State) -> None:
    await state.list(status="undeliverable", direction="inbound", relation="command", outcome="suppressed")
    await state.list(status="queued")  # type: ignore[arg-type]
    await state.list(direction="in")  # type: ignore[arg-type]
    await state.retry_all(relation="answer")  # type: ignore[arg-type]
    await state.cancel_all(outcome="pending")  # type: ignore[arg-type]
    await state.list(state="sent")  # type: ignore[call-arg]


async def check_modes(state: State) -> None:
    await state.stats(by=["channel", "day"])
    await state.prune(0, include=["failed"])
    await state.stats(by="year")  # type: ignore[arg-type]
    await state.prune(0, include=["sent"])  # type: ignore[list-item]
    state.export("xml")  # type: ignore[arg-type]


async def check_results(state: State) -> None:
    assert_type((await state.get("order-1")).status, Status)
    assert_type((await state.list())[0].status, ListedStatus)
    assert_type((await state.timeline("order-1")).steps[0].status, ListedStatus)
    assert_type(await state.counts(), dict[ListedStatus, int])
    (await state.broadcast("news")).counts["queued"]  # type: ignore[index]
    (await state.stats()).total.outcomes["pending"]  # type: ignore[index]
    (await state.stats()).total.failures["timeout"]  # type: ignore[index]
    (await state.prune(0)).kept["sent"]  # type: ignore[index]
