"""Polls for conditions, so that tests do not depend on the machine's speed."""

import asyncio
import time
from inspect import getsourcelines, isawaitable

TIMEOUT_SECONDS = 40.0


async def wait_until(condition, timeout=TIMEOUT_SECONDS):
    """Return the first truthy result of `condition`, a sync or async function.

    After `timeout` seconds, raise `AssertionError` with the condition's location, source and last result.
    """
    return await _poll(condition, bool, lambda: _describe_condition(condition), timeout)


async def wait_for_status(messages, id, status):
    """Return the message's state once it has `status`."""
    return await _poll(
        lambda: messages.state.get(id), lambda state: state.status == status, lambda: f"status {status!r} of {id}"
    )


async def wait_for_event(messages, id, event_type):
    """Return the message's first event of `event_type` once there is one."""

    async def get_first_events():
        return {entry.type: entry.event for entry in reversed(await messages.state.history(id))}

    events = await _poll(get_first_events, lambda events: event_type in events, lambda: f"event {event_type!r} of {id}")
    return events[event_type]


async def _poll(get_value, is_expected, describe, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while True:
        value = get_value()
        if is_expected(value := await value if isawaitable(value) else value):
            return value
        if time.monotonic() >= deadline:
            raise AssertionError(f"timed out after {timeout:g} s waiting for {describe()}\nlast value: {value!r}")
        await asyncio.sleep(0.005)


def _describe_condition(condition):
    try:
        lines, line_number = getsourcelines(condition)
        return f"{condition.__code__.co_filename}:{line_number}:\n{''.join(lines).rstrip()}"
    except TypeError, OSError, AttributeError:
        return repr(condition)
