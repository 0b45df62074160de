"""Registers the bot's commands with a platform. Receiving does not depend on it."""

from collections.abc import Sequence

from ...domain.content import Command
from ...domain.failure import Failure
from ..redacted_logging import log
from ..retry import RetryTimer
from .ingress import ChannelIngress


async def register_commands(ingress: ChannelIngress, commands: Sequence[Command]) -> None:
    """Retry until the platform accepts or rejects `commands`."""

    async def call_receiver() -> None:
        await ingress.get_account()
        await ingress.receiver.register_commands(commands)

    channel = ingress.channel
    timer = RetryTimer(channel.options, channel.runtime)
    while isinstance(failure := await channel.call_with_timeout(call_receiver()), Failure):
        log.warning("%s: cannot register its commands: %s", channel.name, failure)
        if not (failure.is_retryable or failure.is_ambiguous):
            return
        await timer.sleep(failure.retry_after, channel.options.max_backoff)
