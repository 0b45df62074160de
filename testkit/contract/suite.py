"""Selects the contract tests that apply to an adapter, and runs them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import quote

lazy import pytest

from ...adapters.markdown import Dialect
from ...replay.redacted_logging import log
from . import chat_checks, content_checks, edit_checks, failure_checks, fuzz_checks, inbound_checks, thread_checks
from .context import ContractContext, require
from .harness import Harness

type Check = Callable[[ContractContext], Awaitable[None]]


class ContractTest(NamedTuple):
    check: Check
    is_receiving: bool
    """The engine has a handler, so it listens or serves the webhook."""


def proofs_for(harness: Harness) -> dict[str, ContractTest]:
    """Return the contract tests that `harness.sample`'s capabilities require, by name."""
    reply_checks = {thread_checks.check_reply, thread_checks.check_native_quote} if harness.overrides("say") else set()
    receiving_checks = _select_receiving_checks(harness)
    return {
        check.__name__.removeprefix("check_"): ContractTest(check, check in receiving_checks or check in reply_checks)
        for check, is_required in (_select_sending_checks(harness) | receiving_checks).items()
        if is_required
    }


def _select_sending_checks(harness: Harness) -> dict[Check, object]:
    capabilities = harness.sample.capabilities
    return {
        content_checks.check_text: True,
        content_checks.check_text_limit: True,
        content_checks.check_chunking: capabilities.chunking,
        content_checks.check_long_text_is_refused: not capabilities.chunking,
        content_checks.check_literal_text: True,
        content_checks.check_no_crowd_pings: harness.sample.dialect.crowd or harness.crowd_ping,
        content_checks.check_user_mention: type(harness.sample.dialect).mention_user is not Dialect.mention_user,
        content_checks.check_receipt_ids: capabilities.receipt_ids,
        content_checks.check_upload: capabilities.upload,
        content_checks.check_remote_url: capabilities.remote_url,
        content_checks.check_caption: capabilities.caption_limit,
        content_checks.check_album: capabilities.album_limit,
        content_checks.check_voice: capabilities.voice,
        content_checks.check_silent: capabilities.silent,
        content_checks.check_buttons: capabilities.buttons,
        content_checks.check_polls: capabilities.polls,
        content_checks.check_native_payloads: capabilities.native_payloads,
        content_checks.check_origin: capabilities.origin == "native",
        thread_checks.check_reply: capabilities.reply,
        thread_checks.check_native_quote: capabilities.native_quote,
        thread_checks.check_thread: capabilities.topic or capabilities.native_thread,
        chat_checks.check_reactions: capabilities.reactions and capabilities.receipt_ids,
        edit_checks.check_edit: capabilities.edit,
        edit_checks.check_delete: capabilities.delete,
        edit_checks.check_live_preview: capabilities.edit and capabilities.receipt_ids,
        edit_checks.check_native_stream: capabilities.native_stream,
        edit_checks.check_progress: capabilities.progress,
        failure_checks.check_crash_after_posting: True,
        failure_checks.check_crash_before_posting: True,
        failure_checks.check_idempotency_window: capabilities.idempotency_window,
        failure_checks.check_reconcile_sent: capabilities.reconcile,
        failure_checks.check_reconcile_not_sent: capabilities.reconcile and capabilities.proves_absence,
        failure_checks.check_retry_after: capabilities.retry_after,
        failure_checks.check_refusal: harness.overrides("refuse"),
        failure_checks.check_lost_answer: harness.overrides("lose_answer"),
        failure_checks.check_unreachable: harness.overrides("unreachable"),
        failure_checks.check_secrets: harness.secrets,
        fuzz_checks.check_addresses: True,
    }


def _select_receiving_checks(harness: Harness) -> dict[Check, object]:
    capabilities, receiver = harness.sample.capabilities, harness.sample.receiver
    webhook = receiver is not None and receiver.serves_webhook
    has_clicks = receiver and capabilities.buttons and harness.overrides("press")
    return {
        failure_checks.check_delivery_reports: capabilities.delivery_reports,
        inbound_checks.check_arrives_once: receiver,
        inbound_checks.check_reply_reaches_the_chat: receiver,
        inbound_checks.check_redelivery: receiver,
        inbound_checks.check_own_messages: receiver,
        inbound_checks.check_button_press: has_clicks,
        chat_checks.check_reaction_to_user: receiver and capabilities.reactions,
        chat_checks.check_ephemeral: receiver and capabilities.ephemeral,
        chat_checks.check_click_edits_its_message: has_clicks and capabilities.edit,
        chat_checks.check_toast: receiver and capabilities.toasts,
        chat_checks.check_commands: receiver and capabilities.commands,
        inbound_checks.check_forged_webhook: webhook,
        fuzz_checks.check_payloads: receiver,
        fuzz_checks.check_webhook_payloads: webhook,
    }


def prove(harness: Harness, name: str) -> None:
    """Run the test `name` from `proofs_for(harness)` on a new event loop. Raises `AssertionError` if it fails."""
    tests = proofs_for(harness)
    if (test := tests.get(name)) is None:
        raise ValueError(f"name must be one of {sorted(tests)}, got {name!r}")
    with TemporaryDirectory(prefix="sendledger-contract-") as directory, capture_log() as logged:
        asyncio.run(_run_test(harness, test, Path(directory)), loop_factory=asyncio.new_event_loop)
        require_no_leak(harness.secrets, logged.getvalue(), Path(directory))


async def _run_test(harness: Harness, test: ContractTest, directory: Path) -> None:
    async with harness.platform():
        context = ContractContext(harness, directory, is_receiving=test.is_receiving)
        try:
            await context.open()
            await test.check(context)
        finally:
            await context.stop()


class AdapterContract(Harness):
    """Subclass it as `Test...`, and pytest collects one test for each name in `proofs_for`."""

    receiving_only = False
    """Skips the sending tests. For a second transport, such as a webhook, when another subclass runs them."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "proof" in metafunc.fixturenames:
            tests = proofs_for(self)
            names = [name for name, test in tests.items() if test.is_receiving or not self.receiving_only]
            metafunc.parametrize("proof", names)

    def test_contract(self, proof: str) -> None:
        prove(self, proof)


@contextmanager
def capture_log() -> Iterator[StringIO]:
    handler, level = logging.StreamHandler(lines := StringIO()), log.level
    logging.root.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield lines
    finally:
        log.setLevel(level)
        logging.root.removeHandler(handler)


def require_no_leak(secrets: Sequence[str], logged: str, directory: Path) -> None:
    contents = {"the log": logged.encode(errors="replace")}
    contents["the ledger"] = b"".join(path.read_bytes() for path in directory.iterdir() if path.is_file())
    for source, content in contents.items():
        leaked = [
            secret for secret in secrets if secret.encode() in content or quote(secret, safe="").encode() in content
        ]
        require(not leaked, f"no secret in {source}", leaked)
