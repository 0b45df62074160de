"""A real crash after each commit and each platform call of an answer that a handler streams into three messages.

Nothing durable happens between two of those, so this is also a crash before each.
"""

import asyncio
from dataclasses import replace as copy
from itertools import count

import msgspec
import pytest
from msgspec.structs import replace

from sendledger import Failure, File
from sendledger.adapters import PlatformError
from sendledger.adapters.qa import QAPlatform
from sendledger.adapters.telegram import Telegram
from sendledger.adapters.telegram.rich_messages import RichPreviewRenderer
from sendledger.domain.event_registry import JOB_TYPES
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.store.event_store import EventStore
from tests.messages.live.streams import ANSWER, FAST_PREVIEWS, PAGED, PAGES
from tests.support.engines import FAST_RETRY, Clock, create_qa
from tests.support.processes import KILLED, CrashAtNewStep, run_worker
from tests.support.telegram_server import TOKEN
from tests.support.wait import wait_until

TIMEOUT = 5
CHECKPOINTS = [PAGES[0], "second part of it", "third part of", "third part of it"]
"""The texts at which the producer waits for its last preview."""
LATE_EDIT_TEXT = CHECKPOINTS[-1]
MEDIA = "<media>"


class QAProbe:
    def __init__(self, directory):
        self.location = directory / "chats.jsonl"
        self._platform = QAPlatform(self.location)

    def say(self, chat):
        self._platform.say(chat, "question")

    def texts(self, chat):
        return [post.text or MEDIA for post in self._platform.shown(chat)]

    def ever_shown(self, chat):
        entries = map(msgspec.json.decode, self.location.read_bytes().splitlines())
        return {entry.get("text", "") for entry in entries if entry["entry"] == "shown" and entry["chat"] == chat}


class TelegramProbe:
    def __init__(self, server):
        self.location, self._server = server.url, server

    def say(self, chat):
        self._server.say(int(chat), "question")

    def texts(self, chat):
        return self._server.texts(chat)

    def ever_shown(self, chat):
        requests = [request.fields for request in self._server.requests if request.fields.get("chat_id") == chat]
        # The placeholders of reconciliation are silent, and the history records them without their text.
        return {fields["text"] for fields in requests if "text" in fields and "disable_notification" not in fields}


def create_channel(location, case):
    options = FAST_PREVIEWS | {"typing": False, "timeout": TIMEOUT, "stale_after": 0.001 if case == "stale" else None}
    if not isinstance(location, str):
        return create_qa(location, **PAGED | options)
    channel = Telegram(TOKEN, location, rate_limit=False, anchored=case == "deleted", **FAST_RETRY | options)
    channel.capabilities = replace(channel.capabilities, **PAGED)
    channel.preview_renderer = RichPreviewRenderer(channel.capabilities, channel.dialect)
    return channel


def create_bot(database_url, location, case, clock, arm=None):
    """`arm` is set for the first run, which calls it at the point from which crashes are injected."""
    channel = create_channel(location, case)
    messages, edit, edits = MessagesWithRuntime(database_url, {"out": channel}, runtime=clock), channel.edit, []

    async def edit_with_late_preview(call, subject):
        edits.append((call, subject))
        if case == "late" and arm and call.unit.text == LATE_EDIT_TEXT:
            raise PlatformError(Failure("conflict", "no answer yet"))
        await edit(call, subject)
        if case == "late" and not call.is_preview and call.unit.text == PAGES[-1]:
            await edit(copy(call, unit=replace(call.unit, text=LATE_EDIT_TEXT)), subject)
            clock.advance(TIMEOUT + 1)

    async def is_previewed(live, text):
        previews = (await messages.state.get(live.id)).live.previews
        return previews and previews[-1].text == text and (previews[-1].is_confirmed or previews[-1].unconfirmed_edits)

    channel.edit = edit_with_late_preview

    @messages.on_message
    async def answer(inbound):
        async with inbound.live() as live:
            for checkpoint in CHECKPOINTS:
                await live.update(ANSWER[: ANSWER.index(checkpoint) + len(checkpoint)])
                await (
                    wait_until(lambda checkpoint=checkpoint: is_previewed(live, checkpoint))
                    if arm
                    else asyncio.sleep(0.008)
                )
            if arm and case == "deleted":
                await channel.delete(*edits[-1])
            if arm:
                arm()
            await live.finish(ANSWER, attachments=[File(b"bytes", "report.pdf")] if case == "media" else [])

    return messages, channel


async def wait_until_handled(messages, chat):
    await wait_until(lambda: messages.state.list(to=f"out:{chat}", status="handled"))
    await messages.until_idle()


async def answer_until_crash(database_url, location, case, chat, steps_path):
    crash, armed = CrashAtNewStep(steps_path), [True] if case == "in place" else []
    messages, channel = create_bot(database_url, location, case, Clock(), lambda: armed.append(True))

    def wrap(method):
        async def call_with_step(call, *arguments):
            outcome = await method(call, *arguments)
            if armed:
                crash.step(f"{call.unit.action} of {'a preview' if call.is_preview else 'the final'}")
            return outcome

        return call_with_step

    append = EventStore.append

    def commit(store, changes):
        outcome = append(store, changes)
        for change in changes:
            if armed and isinstance(change.after, JOB_TYPES):
                crash.step(" ".join(event.TOPIC for event in change.events))
        return outcome

    EventStore.append = commit
    channel.send, channel.edit, channel.delete = map(wrap, (channel.send, channel.edit, channel.delete))
    async with messages:
        await wait_until_handled(messages, chat)


async def read_recorded_texts(messages, id):
    """Each text that the history says was about to be shown."""
    texts = set()
    for entry in await messages.state.history(id):
        event = entry.event
        if entry.type == "preview_started":
            texts.add(event.text)
        elif entry.type == "preview_edited":
            previews = (await messages.state.get(id, version=entry.version)).live.previews
            texts.add(previews[event.preview_index].text)
        elif entry.type == "attempt_started":
            texts.add((await messages.state.get(id, version=entry.version)).unit.text)
    return texts


@pytest.mark.parametrize(
    ("platform", "case"),
    [
        *(("qa", case) for case in ("in place", "stale", "deleted", "media", "late")),
        *(("telegram", case) for case in ("in place", "deleted", "late")),
    ],
)
async def test_final_is_shown_once_after_crash_at_any_step(database_url, tmp_path, server, platform, case):
    probe = QAProbe(tmp_path) if platform == "qa" else TelegramProbe(server)
    expected_texts, statuses = [*PAGES, *[MEDIA] * (case == "media")], set()
    steps_path = tmp_path / "steps.txt"
    for chat in map(str, count(1)):
        probe.say(chat)
        code = await run_worker(answer_until_crash, database_url, probe.location, case, chat, steps_path)
        assert code in (0, KILLED)
        step = steps_path.read_text().splitlines()[-1] if code == KILLED else "no crash"
        messages, _ = create_bot(database_url, probe.location, case, Clock(offset_seconds=60))
        statuses |= {summary.status for summary in await messages.state.list(to=f"out:{chat}", direction="outbound")}
        async with messages:
            await wait_until_handled(messages, chat)
            (reply,) = await messages.state.list(to=f"out:{chat}", direction="outbound")
            state = await messages.state.get(reply.id)
            assert (probe.texts(chat), state.status, state.job.state) == (expected_texts, "sent", "done"), step
            assert probe.ever_shown(chat) <= await read_recorded_texts(messages, reply.id), step
        if code == 0:
            break
    assert statuses == {"pending", "sending", "sent"}
