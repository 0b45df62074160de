"""`sendledger check`. The command is not async, because it may call `load_application`."""

import asyncio
import logging
from contextlib import nullcontext, suppress
from functools import partial
from typing import Annotated

import typer

from ...domain.errors import InvalidConfig, InvalidInput, StoreError
from . import output
from .bootstrap import create_messages, require_config
from .log_output import log_to_stderr
from .options import EXIT_FAILED, ApplicationTarget, AsJson, ConfigPath
lazy from ...adapters import Adapter, Receipt
lazy from ...messages import Messages
lazy from ...messages.admin.health import check_channel
lazy from ...messages.admin.state import State
lazy from ...messages.loader import load_application
lazy from ...messages.signals import run_until_signal
lazy from ..check.send_check import SendCheck, StepResult

_STYLES = {"ok": "", "failed": "red", "interrupted": "red", "unsupported": "dim", "skipped": "dim"}


def check_channels(
    target: ApplicationTarget = None,
    address: Annotated[
        str | None,
        typer.Option("--send", metavar="ADDRESS", help="Send, edit, recover and delete test messages in this chat."),
    ] = None,
    as_json: AsJson = False,
    config: ConfigPath = None,
) -> None:
    """Check each channel's credentials and scopes, or test one chat with real messages."""
    if target is not None:
        messages = load_application(target)
    elif address is not None:
        messages = create_messages(require_config(config, accepts_application=True), [address])
    else:
        settings = require_config(config, accepts_application=True)
        messages = Messages(settings.database, settings.create_adapters())
    if not messages.channels:
        raise InvalidConfig(f"{target or 'the configuration'} has no channels to check")
    check = _check_credentials(messages, as_json) if address is None else _check_chat(messages, address, as_json)
    if not asyncio.run(check):
        raise typer.Exit(EXIT_FAILED)


async def _check_credentials(messages: Messages, as_json: bool) -> bool:
    adapters, state = messages.channels, messages.state
    checks = [
        check_channel(adapter, await _read_latest_receipt(state, name) if adapter.capabilities.probes_ids else None)
        for name, adapter in adapters.items()
    ]
    results = dict(zip(adapters, await asyncio.gather(*checks), strict=True))
    results |= {name: (False, error) for name, error in messages.unavailable_channels.items()}
    if as_json:
        output.print_json({"channel": name, "ok": ok, "detail": detail} for name, (ok, detail) in results.items())
    else:
        rows = [(name, "ok" if ok else "failed", detail) for name, (ok, detail) in results.items()]
        styles = ["" if ok else "red" for ok, _ in results.values()]
        output.print_table(("CHANNEL", "CHECK", "DETAIL"), rows, styles=styles)
    return all(ok for ok, _ in results.values())


async def _read_latest_receipt(state: State, channel: str) -> Receipt | None:
    """Return None without a usable ledger, which the check of the credentials does not need."""
    with suppress(InvalidConfig, StoreError):
        await state.require_ledger()
        for summary in await state.list(channel=channel, status="sent", newest_first=True, limit=1):
            return (await state.get(summary.id)).receipt
    return None


async def _check_chat(messages: Messages, address: str, as_json: bool) -> bool:
    channel = messages.draft(address, "check").intent.channel
    adapter = messages.channels[channel]
    await _require_free_connection(messages.state, channel, adapter)
    check = SendCheck(adapter, address)
    # The engine's warnings are about the temporary ledger, and the results describe the same failures.
    log_to_stderr(logging.CRITICAL)
    output.print_stderr(f'Sending to {address}. Each test message starts with "{check.label}".')
    await run_until_signal(nullcontext(), partial(check.run, (lambda _: None) if as_json else _print_step))
    remaining = check.list_remaining()
    if as_json:
        steps, remaining_records = [step._asdict() for step in check.results], [item._asdict() for item in remaining]
        output.print_json([{"to": address, "ok": check.has_passed, "steps": steps, "remaining": remaining_records}])
        return check.has_passed
    output.print_lines("", "Left in the chat:" if remaining else "Nothing is left in the chat.")
    for text, platform_id, is_confirmed in remaining:
        id_note = "" if platform_id is None else f" (message {platform_id})"
        output.print_lines(f"  {text}{id_note}{'' if is_confirmed else ', possibly: the outcome is unknown'}")
    return check.has_passed


async def _require_free_connection(state: State, channel: str, adapter: Adapter) -> None:
    """Raise `InvalidInput` if the account allows one connection, and a worker may have it."""
    if adapter.spreads:
        return
    try:
        await state.require_ledger()
    except InvalidConfig:
        return
    if (await state.get_health([channel]))[channel].has_worker:
        raise InvalidInput(f"the channel {channel!r} allows only one connection, and a worker has it: stop it first")


def _print_step(result: StepResult) -> None:
    output.print_styled(f"{result.step:<13}{result.status:<13}{result.detail}", _STYLES[result.status])
