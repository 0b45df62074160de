"""A restored message that ends without being sent is never reported as `failed` if it may have been posted."""

import pytest

from sendledger import File, Messages
from sendledger.adapters.qa import QA
from tests.support.engines import FAST_RETRY, create_qa, create_rejection
from tests.support.wait import wait_for_event

pytestmark = pytest.mark.usefixtures("idle_clock")

SHORT_TIMEOUT = {"timeout": 0.5}


async def send_after_backup(tmp_path, channel, text, **options):
    """Return the message's id, and an instance for a backup that was made before the send."""
    original = Messages(f"sqlite:///{tmp_path / 'original.db'}", {"qa": channel})
    result = await original.enqueue("qa:ann", text, **options)
    await original.state.backup(tmp_path / "backup.db")
    await original.run(until_idle=True)
    return result.id, Messages(f"sqlite:///{tmp_path / 'backup.db'}", {"qa": channel})


async def test_cancellation_before_first_worker_step_has_unknown_result(tmp_path):
    id, restored = await send_after_backup(tmp_path, create_qa(), "hello")
    await restored.state.mark_restored()
    await restored.state.cancel(id)
    assert [result.status for result in await restored.state.results([id])] == ["unknown"]


@pytest.mark.parametrize("source", ["hook", "renderer"])
async def test_rendering_error_has_unknown_result_and_retry_reconciles(tmp_path, monkeypatch, source):
    id, restored = await send_after_backup(tmp_path, channel := create_qa(**SHORT_TIMEOUT), "hello")
    divisors = [0]
    if source == "hook":
        restored.before_send(lambda message: 1 / divisors[0] and None)
    else:
        monkeypatch.setattr(channel, "render", lambda *arguments: 1 / divisors[0] and QA.render(channel, *arguments))
    await restored.run(until_idle=True)
    [result] = await restored.state.results([id])
    assert (result.status, result.failure.not_posted) == ("unknown", False)
    divisors[0] = 1
    await restored.state.retry(id)
    await restored.run(until_idle=True)
    assert (await restored.state.counts(), channel.platform.texts()) == ({"sent": 1}, ["hello"])


async def post_fallback_after_backup(tmp_path):
    channel = QA(**FAST_RETRY | SHORT_TIMEOUT)
    channel.platform.fail(create_rejection("invalid_payload"))
    attachments = [File("https://example.com/a.png", kind="image")]
    return channel, *await send_after_backup(tmp_path, channel, "", attachments=attachments)


async def test_adapter_error_holds_message_whose_fallback_may_be_posted(tmp_path, monkeypatch):
    channel, _, restored = await post_fallback_after_backup(tmp_path)
    monkeypatch.setattr(channel, "needs_preparation", lambda unit: 1 / 0)
    await restored.run(until_idle=True)
    assert await restored.state.counts() == {"unknown_after_send": 1}


async def test_cancellation_has_unknown_result_if_fallback_may_be_posted(tmp_path):
    channel, id, restored = await post_fallback_after_backup(tmp_path)
    channel.platform.fail(create_rejection("rate_limit", retry_after=60))
    async with restored:
        await wait_for_event(restored, id, "retry_scheduled")
        result = await restored.enqueue_cancel(id)
    assert (result.status, result.failure.not_posted) == ("unknown", False)
