"""iMessage against a fake `imsg` subprocess."""

from contextlib import asynccontextmanager

import pytest

from sendledger import Messages
from sendledger.adapters import Attachment, PlatformError
from sendledger.adapters.imessage import IMessage
from sendledger.testkit.contract import AdapterContract, Harness, Seen, prove
from tests.adapters.imessage.fake_server import DUPLICATE_GUID_ERROR, OWN_HANDLE, PERSON, SELF_CHAT, FakeImsg
from tests.support.listeners import SETTINGS, create_recording_engine, wait_for_first_failure
from tests.support.rpc_child import RpcErrorResponse
from tests.support.wait import wait_for_status, wait_until


class DefaultHarness(Harness):
    sample, tracked, posting = IMessage(), False, "send"
    address = sender = PERSON
    fuzz_examples = 20

    @asynccontextmanager
    async def platform(self):
        async with FakeImsg(bridge=self.tracked) as self.imsg:
            self.imsg.add("from before the bot")
            yield

    def adapter(self, **options):
        self.imsg.watchers.clear()
        return IMessage(self.imsg.command, tracked=self.tracked, **options)

    async def shown(self):
        imsg = self.imsg
        texts = {row["guid"]: row["text"] for row in imsg.list_sent_rows()}
        return [Seen(text, id, imsg.files[id], reactions=imsg.reactions.get(id, ())) for id, text in texts.items()]

    async def say(self, text):
        await wait_until(lambda: self.imsg.watchers)
        self.imsg.add(text)

    async def refuse(self):
        not_started = {"disposition": "not_started", "retry_safe": True, "detail": "Not authorized"}
        self.imsg.fail(RpcErrorResponse(-32603, data=not_started), on=self.posting)

    async def lose_answer(self):
        self.imsg.fail(on=self.posting, posted=True)

    def unreachable(self):
        return self.imsg.down()


class TestContract(DefaultHarness, AdapterContract):
    pass


class TrackedHarness(DefaultHarness):
    sample, tracked, posting = IMessage(tracked=True), True, "send.tracked"


@pytest.mark.parametrize("proof", ["reconcile_sent", "lost_answer", "refusal", "reaction_to_user"])
def test_tracked_send_meets_contract(proof):
    prove(TrackedHarness(), proof)


def test_tracked_guarantee_is_at_most_once():
    assert IMessage(tracked=True).capabilities.guarantee == "at_most_once"


@pytest.fixture
async def imsg():
    async with FakeImsg(returns_ids=False) as imsg:
        imsg.add("from before the bot")
        yield imsg


def create_adapter(imsg, **settings):
    return IMessage(imsg.command, **SETTINGS | settings)


async def wait_for_text(received, last_text):
    await wait_until(lambda: last_text in [inbound.text for inbound in received])
    return [inbound.text for inbound in received]


async def test_self_chat_echo_is_dropped(imsg, sqlite_url):
    messages, received = create_recording_engine(sqlite_url, create_adapter(imsg))
    async with messages:
        await wait_until(lambda: imsg.watchers)
        await messages.send(f"chat:{OWN_HANDLE}", "**the** answer")
        imsg.add("the answer", SELF_CHAT)
        imsg.add("a question", SELF_CHAT, is_from_me=True)
        imsg.add("a question", SELF_CHAT)
        assert await wait_for_text(received, "a question") == ["a question"]


async def test_echo_of_other_process_send_is_dropped(imsg, sqlite_url):
    async with Messages(sqlite_url, {"chat": create_adapter(imsg)}) as other_process:
        await other_process.send(f"chat:{OWN_HANDLE}", "reminder")
        await other_process.until_idle()
    messages, received = create_recording_engine(sqlite_url, create_adapter(imsg))
    async with messages:
        await wait_until(lambda: imsg.watchers)
        imsg.add("reminder", SELF_CHAT)
        imsg.add("thanks", SELF_CHAT)
        assert await wait_for_text(received, "thanks") == ["thanks"]


async def test_recovered_send_fills_echo_cache(imsg, sqlite_url):
    imsg.fail(posted=True)
    async with Messages(sqlite_url, {"chat": create_adapter(imsg)}) as messages:
        id = (await messages.send(f"chat:{OWN_HANDLE}", "cut off")).id
    adapter, echo_row = create_adapter(imsg), imsg.add("cut off", SELF_CHAT)
    assert not adapter.receiver.translate(echo_row)[0].own
    async with Messages(sqlite_url, {"chat": adapter}) as messages:
        await messages.state.resolve(id, sent=True)
        await wait_until(lambda: adapter.receiver.translate(echo_row)[0].own)
    assert len(imsg.list_sent_rows()) == 1


async def test_same_text_from_other_person_is_received(imsg, sqlite_url):
    messages, received = create_recording_engine(sqlite_url, create_adapter(imsg))
    async with messages:
        await wait_until(lambda: imsg.watchers)
        await messages.send(f"chat:{PERSON}", "ok")
        imsg.add("ok")
        imsg.add("bye")
        assert await wait_for_text(received, "bye") == ["ok", "bye"]


async def test_watch_resumes_after_restart_overflow_and_database_reset(imsg, sqlite_url):
    async with create_recording_engine(sqlite_url, create_adapter(imsg))[0]:
        await wait_until(lambda: imsg.watchers)
    imsg.add("while stopped")
    imsg.add("synced from long ago", created_at="2020-01-01T00:00:00Z")
    messages, received = create_recording_engine(sqlite_url, create_adapter(imsg))
    async with messages:
        await wait_for_text(received, "while stopped")
        imsg.notify("watch.overflow", {"resume_after_rowid": 3})
        imsg.watchers.clear()
        imsg.add("past the overflow")
        await wait_for_text(received, "past the overflow")
        imsg.close_connections()
        del imsg.rows[1:]
        await wait_until(lambda: imsg.watchers)
        imsg.add("anew")
        assert await wait_for_text(received, "anew") == ["while stopped", "past the overflow", "anew"]


async def test_first_row_added_during_downtime_is_received(imsg, sqlite_url):
    imsg.rows.clear()
    async with create_recording_engine(sqlite_url, create_adapter(imsg))[0]:
        await wait_until(lambda: imsg.watchers)
    imsg.watchers.clear()
    imsg.add("while stopped")
    messages, received = create_recording_engine(sqlite_url, create_adapter(imsg))
    async with messages:
        await wait_until(lambda: imsg.watchers)
        imsg.add("later")
        assert await wait_for_text(received, "later") == ["while stopped", "later"]


async def test_edits_and_tapbacks_are_received(imsg, sqlite_url):
    messages, received = create_recording_engine(sqlite_url, create_adapter(imsg))
    async with messages:
        await wait_until(lambda: imsg.watchers)
        row = imsg.add("helo")
        for year, text in enumerate(["hello", "hello!"], 2100):
            edit = row | {"type": "edited", "text": text, "edited_at": f"{year}-01-01T00:00:00Z"}
            imsg.notify("message", {"message": edit})
        imsg.notify("message", {"message": row | {"type": "unsent", "text": ""}})
        for is_add in True, False:
            imsg.add(
                "Liked", is_reaction=True, is_reaction_add=is_add, reaction_emoji="👍", reacted_to_guid=row["guid"]
            )
        await wait_until(lambda: len(received) == 5)
    assert [(inbound.event.kind, inbound.text, inbound.event.value) for inbound in received] == [
        ("message", "helo", None),
        ("edit", "hello", None),
        ("edit", "hello!", None),
        ("reaction", "", "👍"),
        ("reaction", "", None),
    ]
    assert {inbound.event.platform_id for inbound in received} == {row["guid"]}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"poll": {"kind": "created", "question": "Lunch?", "options": [{"text": "Yes"}]}}, "[Poll: Lunch?, Yes]"),
        ({"attachments": [{"original_path": "/a.heic", "is_sticker": True}]}, "[Sticker]"),
        ({"balloon_bundle_id": "com.apple.Handwriting"}, "[App: com.apple.Handwriting]"),
        ({"poll": {"kind": "vote"}, "balloon_bundle_id": "com.apple.messages.Polls"}, ""),
    ],
)
def test_content_without_body_has_text(fields, expected):
    (event,) = IMessage().receiver.translate(FakeImsg().add("\ufffc", **fields))
    assert (event.kind, event.body.text) == ("message" if expected else "other", expected)


async def test_removing_a_replaced_tapback_keeps_the_current_one(imsg, sqlite_url):
    imsg.bridge, id = True, imsg.add("question")["guid"]
    async with Messages(sqlite_url, {"chat": create_adapter(imsg, tracked=True)}) as messages:
        for emoji in "👀", "👍":
            await messages.add_reaction(f"chat:{PERSON}", emoji, platform_id=id)
        await messages.remove_reaction(f"chat:{PERSON}", "👀", platform_id=id)
        assert imsg.reactions == {id: ["👍"]}
        await messages.remove_reaction(f"chat:{PERSON}", "👍", platform_id=id)
    assert imsg.reactions == {id: []}


async def test_blocked_subprocess_is_restarted(imsg, sqlite_url):
    imsg.fail(RpcErrorResponse(-32004))
    async with Messages(sqlite_url, {"chat": create_adapter(imsg)}) as messages:
        assert (await messages.send(f"chat:{PERSON}", "hello")).status == "sent"
    assert (len(imsg.list_sent_rows()), imsg.started) == (1, 2)


async def test_may_have_completed_is_unknown_outcome(imsg, sqlite_url):
    imsg.fail(RpcErrorResponse(-32001, data={"disposition": "may_have_completed"}))
    async with Messages(sqlite_url, {"chat": create_adapter(imsg)}) as messages:
        assert (await messages.send(f"chat:{PERSON}", "hello")).status == "unknown"


async def test_tracked_send_with_late_row_is_not_resent(imsg, sqlite_url):
    imsg.bridge = True
    imsg.fail(RpcErrorResponse(-32603, data=DUPLICATE_GUID_ERROR), on="send.tracked", posted=True)
    async with Messages(sqlite_url, {"chat": create_adapter(imsg, tracked=True)}) as messages:
        ids = [(await messages.enqueue(f"chat:{PERSON}", text)).id for text in ("late", "prompt")]
        receipts = [(await wait_for_status(messages, id, "sent")).receipt.primary_id for id in ids]
    assert receipts == [row["guid"] for row in imsg.list_sent_rows()]


async def test_missing_program_is_named_and_not_posted(sqlite_url, tmp_path):
    async with Messages(sqlite_url, {"chat": IMessage(str(tmp_path / "imsg"), **SETTINGS)}) as messages:
        failure = await wait_for_first_failure(messages, f"chat:{PERSON}")
    assert failure.not_posted and "imsg: No such file" in failure.detail


async def test_download_is_restricted_to_attachments_dir(tmp_path):
    (directory := tmp_path / "attachments").mkdir()
    (directory / "photo").write_bytes(b"photo")
    (tmp_path / "diary").write_bytes(b"diary")
    download = IMessage(attachments_dir=str(directory)).receiver.download
    assert await download(Attachment("file", "a", reference={"path": f"{directory}/photo"})) == b"photo"
    with pytest.raises(PlatformError, match="outside"):
        await download(Attachment("file", "a", reference={"path": f"{directory}/../diary"}))


def test_incoming_file_has_size_and_resolved_path():
    file = {"filename": "~/a.png", "original_path": "/Users/me/a.png", "mime_type": "image/png", "total_bytes": 5}
    (event,) = IMessage().receiver.translate(FakeImsg().add("\ufffc", attachments=[file]))
    assert event.body.attachments == (
        Attachment("image", "a.png", "image/png", 5, reference={"path": "/Users/me/a.png"}),
    )


async def test_tracked_send_with_rewritten_guid_is_held(imsg, sqlite_url):
    imsg.bridge = imsg.rewrites_guids = True
    imsg.fail(RpcErrorResponse(-32001, data={"disposition": "may_have_completed"}), on="send.tracked", posted=True)
    adapter = create_adapter(imsg, tracked=True, timeout=1.5, settle=0.01, backoff=0.01)
    async with Messages(sqlite_url, {"chat": adapter}) as messages:
        id = (await messages.enqueue(f"chat:{PERSON}", "once")).id

        async def is_finished():
            state = await messages.state.get(id)
            return state.job.is_held or state.status in ("sent", "failed")

        await wait_until(is_finished)
        assert (await messages.state.get(id)).status == "unknown_after_send"
    assert [row["text"] for row in imsg.list_sent_rows()] == ["once"]
