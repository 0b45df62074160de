"""An operator retries a failed final before its cleanup has finished. These tests run on virtual time."""

import asyncio

from sendledger.adapters import PlatformError
from sendledger.adapters.qa import QA
from sendledger.adapters.qa.platform import LOST_RESPONSE
from tests.messages.live.streams import ANSWER, INTERRUPTED_MARKER, PAGED, PAGES
from tests.support.engines import create_rejection


def test_retry_does_not_edit_discarded_status_line(sendledger_sandbox, monkeypatch):
    sandbox, delete, delete_calls = sendledger_sandbox, QA.delete, []

    async def retry_during_first_delete(adapter, call, subject):
        delete_calls.append((adapter, call, subject))
        if len(delete_calls) > 1:
            return await delete(adapter, call, subject)
        assert sandbox.platform.texts() == ["thinking", PAGES[1]]
        await sandbox.messages.state.retry(call.message_id)
        raise PlatformError(LOST_RESPONSE)

    async def write(messages):
        async with messages.live("qa:ann") as live:
            await live.progress("thinking")
            await asyncio.sleep(1)
            sandbox.platform.fail(create_rejection("permission"), skip=1)
            await live.finish(ANSWER)

    monkeypatch.setattr(QA, "delete", retry_during_first_delete)
    sandbox.start(preview_interval=0.1, **PAGED)
    sandbox.run(write)
    sandbox.settle()

    assert sandbox.platform.texts() == PAGES


def test_marker_in_flight_does_not_overwrite_retried_final(sendledger_sandbox, monkeypatch):
    sandbox, edit, overwritten_texts = sendledger_sandbox, QA.edit, []

    async def retry_during_marking(adapter, call, subject):
        if call.unit.text.endswith(INTERRUPTED_MARKER):
            await sandbox.messages.state.retry(call.message_id)
            await asyncio.sleep(1)
            overwritten_texts.append(sandbox.platform.texts()[0])
        await edit(adapter, call, subject)

    async def delay_commit(*_):
        await asyncio.sleep(2)

    async def write(messages):
        async with messages.live("qa:ann") as live:
            await live.append("first")
            await asyncio.sleep(1)
            sandbox.platform.fail(create_rejection("permission"))
            await live.finish(ANSWER)

    monkeypatch.setattr(QA, "edit", retry_during_marking)
    sandbox.start(lambda messages: messages.after_send_success(delay_commit), preview_interval=0.1, **PAGED)
    sandbox.run(write)
    sandbox.settle()

    assert (overwritten_texts, sandbox.platform.texts()) == ([PAGES[0]], PAGES)
