"""Runs an engine with one adapter, for that adapter's tests."""

from sendledger import Messages

from .engines import FAST_RETRY
from .wait import wait_until

SETTINGS = FAST_RETRY | {"rate_limit": False, "grace": 0, "typing": False}
SHORT_LEASE_SECONDS = 3
"""For tests of a listener's health, which is stored when the lease is renewed."""


def create_recording_engine(database_url, adapter, **engine):
    """Return an engine whose channel is `chat`, and the list of the events that reach its handlers."""
    messages, received = Messages(database_url, {"chat": adapter}, **engine), []

    async def record(inbound):
        received.append(inbound)

    for register in messages.on_message, messages.on_command, messages.on_edit, messages.on_reaction:
        register(record)
    return messages, received


async def wait_for_first_failure(messages, address):
    """Enqueue a message to `address`, and return the failure of its first attempt."""
    id = (await messages.enqueue(address, "hello")).id

    async def find_failure():
        events = [entry.event for entry in await messages.state.history(id)]
        return next(filter(None, (getattr(event, "failure", None) for event in events)), None)

    return await wait_until(find_failure)


async def get_listener_problem(messages):
    """Return the problem in the health of `chat`'s listener, or None."""
    health = await messages.state.hearing("chat")
    return health and health.problem
