"""A real crash before and after each commit, platform call and hook of one multi-part send."""

from itertools import count

import pytest

from sendledger import File
from sendledger.messages.injection import MessagesWithRuntime
from tests.support.engines import (
    IDEMPOTENT,
    MULTIPART_TEXT,
    NO_RECONCILE,
    PARTS,
    SMALL_TEXT_LIMIT,
    Clock,
    create_qa,
    get_event_types,
    list_calls,
)
from tests.support.processes import KILLED, CrashAtNewStep, run_worker

FILE_CONTENT = b"the bytes of a report"
EXPECTED_POSTS = [*PARTS, FILE_CONTENT]
MIN_STEP_COUNT = 2 * (1 + 5 * len(EXPECTED_POSTS) + 2 + 2)
"""Two for each of: the intent, a unit's two calls and three commits, the two hooks, the receipt and the ack."""


def create_engine(database_url, directory, settings, chat, step=lambda label: None, offset_seconds=0):
    channel = create_qa(directory / "chats.jsonl", prepares=True, **SMALL_TEXT_LIMIT, **settings)
    messages = MessagesWithRuntime(database_url, {"qa": channel}, runtime=Clock(offset_seconds))

    def create_hook(name):
        def hook(message, result):
            step(f"before {name}")
            (directory / f"{chat}.{name}").write_text(str(len(result.receipt.parts)))
            step(f"after {name}")

        return hook

    messages.after_send_success(create_hook("succeeded"))
    messages.after_commit(create_hook("committed"))
    return messages, channel


async def send_until_crash(database_url, directory, settings, chat, steps_path):
    crash = CrashAtNewStep(steps_path).watch_commits().watch_calls()
    messages, _ = create_engine(database_url, directory, settings, chat, crash.step)
    async with messages:
        await messages.send(f"qa:{chat}", MULTIPART_TEXT, attachments=[File(FILE_CONTENT, "report.pdf")], key=chat)
        await messages.until_idle()


@pytest.mark.parametrize(
    "settings", [IDEMPOTENT, {"reconcile": True}, NO_RECONCILE], ids=["idempotency key", "reconcile", "no reconcile"]
)
async def test_crash_at_any_step_resumes_at_first_unit_without_receipt(database_url, tmp_path, settings):
    resolutions, recoveries, steps_path = set(), set(), tmp_path / "steps.txt"
    for run_number in count(1):
        chat = f"run{run_number}"
        if (exit_code := await run_worker(send_until_crash, database_url, tmp_path, settings, chat, steps_path)) == 0:
            break
        assert exit_code == KILLED
        step = steps_path.read_text().splitlines()[-1]
        messages, channel = create_engine(database_url, tmp_path, settings, chat, offset_seconds=60)
        post_count = len(channel.platform.shown(chat))
        if step.startswith("before outbound.intent_recorded"):
            assert (post_count, await messages.state.list(to=f"qa:{chat}")) == (0, [])
            continue
        crashed_state = await messages.state.get(chat)
        assert post_count <= crashed_state.attempts, "a post has no committed attempt"

        async with messages:
            await messages.until_idle()
            # Of the four steps in `sending`, only the two inside the platform's call leave the outcome unknown.
            event_types = await get_event_types(messages, chat)
            is_unknown, is_recovered = "outcome_unknown" in event_types, "attempt_recovered" in event_types
            assert is_unknown + is_recovered == (crashed_state.status == "sending"), step
            if is_recovered:
                recoveries.add(post_count > crashed_state.next_unit_index)
            if settings is NO_RECONCILE and is_unknown:
                assert (await messages.state.get(chat)).job.is_held
                assert list_calls(channel) == []
                resolutions.add(post_count > crashed_state.next_unit_index)
                await messages.state.resolve(chat, sent=post_count > crashed_state.next_unit_index)
                await messages.until_idle()
            state = await messages.state.get(chat)

        posts = channel.platform.shown(chat)
        assert [post.data or post.text for post in posts] == EXPECTED_POSTS, step
        assert len(list_calls(channel)) == len(EXPECTED_POSTS) - (
            crashed_state.next_unit_index if settings is IDEMPOTENT and is_unknown else post_count
        ), step
        assert len(list_calls(channel, "prepare")) == len(EXPECTED_POSTS) - sum(
            bool(unit.prepared) for unit in crashed_state.units
        ), step
        assert [post.native for post in posts] == [unit.prepared for unit in state.units], step
        assert (state.status, state.job.is_acked) == ("sent", True), step
        assert [(tmp_path / f"{chat}.{name}").read_text() for name in ("succeeded", "committed")] == ["4", "4"], step
    assert run_number > MIN_STEP_COUNT
    assert recoveries == {True, False}
    assert resolutions == ({True, False} if settings is NO_RECONCILE else set())
