"""Signal against the fake daemon."""

from contextlib import asynccontextmanager

import pytest

from sendledger import Messages, mention
from sendledger.adapters import InvalidConfig
from sendledger.adapters.signal import Signal
from sendledger.messages.attachments import File
from sendledger.testkit.contract import AdapterContract, Seen
from tests.adapters.signal.fake_server import ACCOUNT, GROUP, NUMBER, PERSON, SignalDaemon, build_error
from tests.support.listeners import SETTINGS, create_recording_engine, wait_for_first_failure
from tests.support.wait import wait_until


class TestContract(AdapterContract):
    sample = Signal(ACCOUNT, "http://127.0.0.1")
    address = sender = PERSON
    fuzz_examples = 20

    @asynccontextmanager
    async def platform(self):
        async with SignalDaemon() as self.daemon:
            yield

    def adapter(self, **options):
        self.daemon.listeners.clear()
        return Signal(ACCOUNT, self.daemon.url, **options)

    async def shown(self):
        return [
            Seen(
                message["text"],
                str(timestamp),
                message["file"],
                reply_to=f"{message['quoteTimestamp']}:{message['quoteAuthor']}" if "quoteAuthor" in message else None,
                quote=message.get("quoteMessage"),
                album=message["files"],
                reactions=self.daemon.reactions.get(timestamp, ()),
                mentioned_ids=[item.split(":")[2] for item in message["mentions"]],
            )
            for timestamp, message in self.daemon.sent.items()
        ]

    async def say(self, text):
        await wait_until(lambda: self.daemon.listeners)
        self.daemon.push(dataMessage={"message": text})

    async def echo(self, message):
        self.daemon.push(sourceNumber=ACCOUNT, syncMessage={"sentMessage": {"message": message.text}})
        self.daemon.push(sourceNumber=ACCOUNT, dataMessage={"message": message.text})

    async def refuse(self):
        self.daemon.fail(200, build_error(-4, "Untrusted identity", {"type": "IDENTITY_FAILURE"}))

    async def throttle(self, seconds):
        self.daemon.fail(
            200, build_error(-5, "Rate limit", {"type": "RATE_LIMIT_FAILURE", "retryAfterSeconds": seconds})
        )

    async def lose_answer(self):
        self.daemon.fail(drop=True, posted=True)

    def unreachable(self):
        return self.daemon.down()


@pytest.fixture
async def daemon():
    async with SignalDaemon() as daemon:
        yield daemon


@pytest.fixture
async def messages(daemon, sqlite_url):
    async with Messages(sqlite_url, {"chat": Signal(ACCOUNT, daemon.url, **SETTINGS)}) as messages:
        yield messages


async def test_live_reply_is_sent_once(daemon, messages):
    async with messages.live(f"chat:{NUMBER}") as live:
        await live.append("one\n\n")
        await live.append("two")
    assert [message["text"] for message in daemon.sent.values()] == ["one\n\ntwo"]
    assert len(daemon.calls("rpc")) == 1


async def test_styles_are_utf16_ranges_and_literal_tags_stay_text(daemon, messages):
    await messages.send(f"chat:{NUMBER}", "😀 **a _b_** `<b>` [c](https://example.com/?a&copy=1)")
    (sent,) = daemon.sent.values()
    assert sent["text"] == "😀 a b <b> c (https://example.com/?a&copy=1)"
    assert sent["styles"] == ["3:3:BOLD", "5:1:ITALIC", "7:3:MONOSPACE"]


async def test_spoiler_and_mention_are_utf16_ranges(daemon, messages):
    await messages.send(f"chat:group:{GROUP}", f"😀 <{NUMBER}> ||a {mention(PERSON, 'Ada')}|| {mention('7>', 'Bob')}")
    (sent,) = daemon.sent.values()
    assert sent["text"] == f"😀 <{NUMBER}> a \ufffc @Bob"
    assert (sent["styles"], sent["mentions"]) == (["18:3:SPOILER"], [f"20:1:{PERSON}"])


@pytest.mark.parametrize("earlier_texts", [[], ["earlier"]])
async def test_events_during_downtime_are_replayed(daemon, sqlite_url, earlier_texts):
    daemon.push(receiptMessage={})
    messages, received = create_recording_engine(sqlite_url, Signal(ACCOUNT, daemon.url, **SETTINGS))
    expected_id = "17-2" if earlier_texts else "0"

    async def is_cursor_stored():
        cursor = (await messages.state.channel("chat")).cursor
        return cursor and cursor.cursor == expected_id

    async with messages:
        await wait_until(lambda: daemon.listeners)
        for text in earlier_texts:
            daemon.push(dataMessage={"message": text})
        await wait_until(is_cursor_stored)
        await messages.until_idle()
    daemon.push(dataMessage={"message": "missed"})
    messages, received = create_recording_engine(sqlite_url, Signal(ACCOUNT, daemon.url, **SETTINGS))
    async with messages:
        await wait_until(lambda: received)
    assert [inbound.text for inbound in received] == ["missed"]
    assert [call.headers.get("Last-Event-ID") for call in daemon.calls("events")] == [None, expected_id]


def translate_message(data):
    envelope = {"timestamp": 1, "sourceUuid": PERSON, "dataMessage": {"message": None} | data}
    return Signal(ACCOUNT).receiver.translate({"envelope": envelope})[0]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"sticker": {"packId": "ab", "stickerId": 3}}, "[Sticker]"),
        ({"pollCreate": {"question": "Lunch?", "options": ["Yes", "No"]}}, "[Poll: Lunch?, Yes, No]"),
        ({"payment": {"note": "Thanks", "receipt": "AA=="}}, "[Payment: Thanks]"),
        ({"attachments": [{"id": "f", "caption": "A chart"}]}, "A chart"),
        (
            {"contacts": [{"name": {"given": "Ada", "family": "King"}, "phone": [{"value": NUMBER}], "email": None}]},
            f"[Contact: Ada King, {NUMBER}]",
        ),
    ],
)
def test_content_without_body_has_text(data, expected):
    event = translate_message(data)
    assert (event.kind, event.body.text) == ("message", expected)


def test_voice_note_has_kind_voice():
    event = translate_message({"attachments": [{"id": "f", "contentType": "audio/aac", "isVoiceNote": True}]})
    assert event.body.attachments[0].kind == "voice"


def test_undecryptable_message_is_rejected_with_error_type():
    raw = {"exception": {"type": "UntrustedIdentityException"}, "envelope": {"timestamp": 1, "sourceUuid": PERSON}}
    (event,) = Signal(ACCOUNT).receiver.translate_or_reject(raw)
    assert event.target.id == PERSON and "UntrustedIdentityException" in event.rejection_reason


async def test_partial_group_send_is_not_retried(daemon, messages):
    result = await messages.send(f"chat:group:{GROUP}", attachments=[File(b"x", "a;base64,b.txt")])
    assert (result.status, result.receipt.primary.raw) == ("sent", {"missed": 1})
    assert [(message["to"], message["file"]) for message in daemon.sent.values()] == [(GROUP, b"x")]


@pytest.mark.parametrize(
    ("response", "kind", "not_posted"),
    [
        (build_error(-1, "Failed", {"type": "UNREGISTERED_FAILURE"}), "not_found", True),
        (build_error(-1, "Failed", {"type": "NETWORK_FAILURE"}), "transient", False),
        (build_error(-1, "User is not a member in group: Account does not exist (AA==)"), "permission", True),
        (build_error(-32602, "Specified account does not exist"), "auth", True),
        (build_error(-32603), "transient", False),
        ({"result": {}}, "unknown", False),
    ],
)
async def test_error_classification(daemon, messages, response, kind, not_posted):
    daemon.fail(200, response)
    failure = await wait_for_first_failure(messages, f"chat:{NUMBER}")
    assert (failure.kind, failure.not_posted) == (kind, not_posted)


async def test_group_events_are_received_after_unparsable_event(daemon, sqlite_url):
    messages, received = create_recording_engine(sqlite_url, Signal(ACCOUNT, daemon.url, **SETTINGS))
    group = {"groupInfo": {"groupId": GROUP}}
    async with messages:
        await wait_until(lambda: daemon.listeners)
        daemon.push(dataMessage=7)
        command_message = {"message": "\ufffc /go now", "mentions": [{"start": 0, "number": ACCOUNT}]}
        first = daemon.push(
            dataMessage=group | command_message | {"attachments": [{"id": "f", "contentType": "image/png"}]}
        )
        daemon.push(editMessage={"targetSentTimestamp": first, "dataMessage": group | {"message": "stop"}})
        reaction = {"emoji": "👍", "targetSentTimestamp": 5, "targetAuthorNumber": ACCOUNT}
        daemon.push(dataMessage=group | {"reaction": reaction})
        await wait_until(lambda: len(received) == 3)
        assert await received[0].attachments[0].read() == b"bytes of f"
    assert [(inbound.event.kind, inbound.event.platform_id, inbound.event.value) for inbound in received] == [
        ("command", f"{first}:{PERSON}", "go"),
        ("edit", f"{first}:{PERSON}", None),
        ("reaction", "5", "👍"),
    ]
    assert received[0].event.mentioned and received[0].event.target.id == f"group:{GROUP}"


def test_malformed_account_is_rejected():
    with pytest.raises(InvalidConfig, match="international form"):
        Signal("555")
