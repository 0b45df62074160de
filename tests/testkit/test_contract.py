"""The contract suite fails an adapter that declares what it cannot do."""

import logging
import re
from dataclasses import replace as replace_fields
from itertools import count

import pytest
from msgspec.structs import replace

from sendledger.adapters import Dialect, PlatformError, ReceiptPart, Sender, Target, Verdict, refused
from sendledger.adapters.qa import QA, QAPlatform
from sendledger.testkit.contract import AdapterContract, ContractViolation, context, proofs_for, prove
from tests.adapters.qa.test_contract import SECRET, TEXT_ONLY, QAHarness

WEBHOOK = {"webhook_secret": SECRET}
STREAMS = {"native_stream": True, "progress": True}
IDEMPOTENT = {"reconcile": False, "idempotency_window": 300}


def create_harness(defect=None, settings=None, **members):
    """Return the QA harness, with `defect` applied to each adapter that it builds."""

    def build(**arguments):
        adapter = QA(**arguments)
        if defect is not None:
            defect(adapter)
        return adapter

    members = {"build": staticmethod(build), "settings": settings or {}, "patience": 0.0, "signs_body": False} | members
    return type("DefectiveHarness", (QAHarness,), members)()


def alter_posts(change=None, window=None, **fields):
    """Return a defect that changes each message before the platform stores it."""

    def defect(adapter):
        def post(message, declared):
            message = replace(message, **fields | (change(message) if change else {}))
            return QAPlatform.post(adapter.platform, message, declared if window is None else window)

        adapter.platform.post = post

    return defect


def wrap_method(path, wrapper):
    """Replaces a method by `wrapper(original, *arguments)`."""

    def defect(adapter):
        *part, name = path.split(".")
        owner = getattr(adapter, part[0]) if part else adapter
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(original, *arguments))

    return defect


def stub_method(path, value):
    async def return_value(original, *arguments):
        return value

    return wrap_method(path, return_value)


def alter_incoming(change):
    return wrap_method("receiver._build_incoming", lambda read, update: replace(event := read(update), **change(event)))


def alter_failure(**fields):
    async def send(original, call):
        try:
            return await original(call)
        except PlatformError as error:
            raise PlatformError(replace(error.failure, **fields)) from None

    return wrap_method("send", send)


def reject_repeat(method):
    seen_keys = set()

    async def call_once(original, call, subject):
        if call.key in seen_keys:
            raise refused("permission", "that is done already")
        seen_keys.add(call.key)
        await original(call, subject)

    return wrap_method(method, call_once)


async def retry_send(send, call):
    try:
        return await send(call)
    except PlatformError:
        return await send(call)


async def invent_id(send, call):
    return replace(await send(call), platform_id=call.key)


async def log_secret(send, call):
    logging.getLogger("sendledger.adapters").debug("using %s", SECRET)
    return await send(call)


async def store_secret(send, call):
    return replace(await send(call), raw={"token": SECRET})


def count_utf16(adapter):
    adapter._check_length = QA(text_unit="utf16", text_limit=adapter.capabilities.text_limit)._check_length


def remove_stream(adapter):
    adapter.stream = None


async def reject_call(original, *arguments):
    raise refused("invalid_payload", "not here")


def set_mention_dialect(adapter):
    class MentionDialect(Dialect):
        def mention_user(self, inner, user_id):
            return inner

    adapter.dialect = MentionDialect()


def detect_pings(self, message):
    return replace_fields(QAHarness.convert_message(self, message), pings="@all" in message.text)


async def do_nothing(self, *arguments):
    pass


unique_ids = map(str, count())

DEFECTS = {
    "corrupts text": ("text", "just", create_harness(alter_posts(text="other"))),
    "overstates its limit": (
        "text_limit",
        "whole",
        create_harness(alter_posts(lambda sent: {"text": sent.text[:4000]})),
    ),
    "counts in the wrong unit": ("text_limit", "to be sent", create_harness(count_utf16)),
    "loses a chunk": (
        "chunking",
        "every word",
        create_harness(wrap_method("render", lambda plan, *arguments: plan(*arguments)[:1])),
    ),
    "accepts long text without chunking": (
        "long_text_is_refused",
        "rejected",
        create_harness(wrap_method("validate", lambda *_: None), {"chunking": False}),
    ),
    "lets markup be read": (
        "literal_text",
        "literal",
        create_harness(alter_posts(lambda sent: {"text": sent.text.strip("*")})),
    ),
    "allows a mass mention": (
        "no_crowd_pings",
        "a ping only",
        create_harness(crowd_ping="@all", convert_message=detect_pings),
    ),
    "mentions nobody": ("user_mention", "a mention of", create_harness(set_mention_dialect)),
    "invents ids": ("receipt_ids", "the ids", create_harness(wrap_method("send", invent_id))),
    "corrupts uploads": ("upload", "bytes", create_harness(alter_posts(data=b"other"))),
    "drops URLs": ("remote_url", "the file at", create_harness(alter_posts(file=None))),
    "posts an album's items separately": ("album", "one album", create_harness(alter_posts(album=None))),
    "drops captions": ("caption", "caption", create_harness(alter_posts(text=""))),
    "sends voice as a file": ("voice", "voice note", create_harness(alter_posts(kind="media"))),
    "is never silent": ("silent", "silent", create_harness(alter_posts(silent=False))),
    "is always silent": ("silent", "silent", create_harness(alter_posts(silent=True))),
    "drops buttons": ("buttons", "buttons", create_harness(alter_posts(buttons=()))),
    "drops polls": ("polls", "poll", create_harness(alter_posts(poll=None))),
    "drops native payloads": ("native_payloads", "card", create_harness(alter_posts(native=None))),
    "drops origin tags": ("origin", "a tag", create_harness(alter_posts(origin=None))),
    "drops replies": ("reply", "a reply to", create_harness(alter_posts(reply_to=None))),
    "drops quotes": ("native_quote", "the quote", create_harness(alter_posts(quote=None))),
    "drops threads": ("thread", "in the thread", create_harness(alter_posts(thread=None))),
    "does not edit": ("edit", "just", create_harness(stub_method("edit", None))),
    "does not delete": ("delete", "just", create_harness(stub_method("delete", None))),
    "does not react": ("reactions", "the reactions", create_harness(stub_method("add_reaction", None))),
    "keeps a removed reaction": ("reactions", "the reactions", create_harness(stub_method("remove_reaction", None))),
    "rejects a reaction to a user": (
        "reaction_to_user",
        "to be sent",
        create_harness(wrap_method("add_reaction", reject_call)),
    ),
    "posts an ephemeral message publicly": (
        "ephemeral",
        "visible_to",
        create_harness(alter_posts(visible_to=None)),
    ),
    "omits the clicked message's id": (
        "click_edits_its_message",
        "the clicked message",
        create_harness(alter_incoming(lambda _: {"platform_id": None})),
    ),
    "shows no toast": ("toast", "the toast", create_harness(stub_method("receiver.show_toast", None))),
    "registers no commands": (
        "commands",
        "the commands",
        create_harness(stub_method("receiver.register_commands", None)),
    ),
    "cannot repeat an edit": ("edit", "repeated edit", create_harness(reject_repeat("edit"))),
    "cannot repeat a delete": ("delete", "repeated delete", create_harness(reject_repeat("delete"))),
    "shows no preview": ("live_preview", "just", create_harness(alter_posts(text="…"))),
    "has no stream": ("native_stream", "a `stream`", create_harness(remove_stream, STREAMS)),
    "streams by edits": (
        "native_stream",
        "not ordinary",
        create_harness(wrap_method("stream.begin", reject_call), STREAMS, patience=20),
    ),
    "hides progress": (
        "progress",
        "status",
        create_harness(wrap_method("stream._show_status", lambda *_: None), STREAMS, patience=0.2),
    ),
    "has keys that are ignored": ("idempotency_window", "just", create_harness(alter_posts(window=0), IDEMPOTENT)),
    "changes its key": (
        "crash_after_posting",
        "just",
        create_harness(alter_posts(lambda _: {"key": next(unique_ids)}), IDEMPOTENT),
    ),
    "never finds a message": ("reconcile_sent", "just", create_harness(stub_method("reconcile", Verdict("not_sent")))),
    "hides a wrong verdict behind a key": (
        "reconcile_sent",
        "just|no second attempt",
        create_harness(stub_method("reconcile", Verdict("not_sent")), {"idempotency_window": 300}),
    ),
    "finds another message": (
        "reconcile_sent",
        "the receipt to name",
        create_harness(stub_method("reconcile", Verdict("sent", (ReceiptPart("99"),)))),
    ),
    "finds what is not there": (
        "reconcile_not_sent",
        "just",
        create_harness(stub_method("reconcile", Verdict("sent"))),
    ),
    "never resolves": ("crash_before_posting", "just", create_harness(stub_method("reconcile", Verdict("unresolved")))),
    "retries by itself": ("lost_answer", "just", create_harness(wrap_method("send", retry_send), {"reconcile": False})),
    "treats a lost response as a rejection": ("lost_answer", "just", create_harness(alter_failure(not_posted=True))),
    "treats a connection error as ambiguous": (
        "unreachable",
        "not_posted",
        create_harness(alter_failure(not_posted=False)),
    ),
    "treats a rejection as transient": ("refusal", "to fail", create_harness(alter_failure(kind="transient"))),
    "ignores a requested wait": ("retry_after", "a wait of", create_harness(alter_failure(retry_after=None))),
    "does not name its secret": ("secrets", "no secret", create_harness(secrets=["q7Zx9f3Kp2Lm"])),
    "logs its secret": ("text", "in the log", create_harness(wrap_method("send", log_secret), secrets=[SECRET])),
    "stores its secret": ("text", "in the ledger", create_harness(wrap_method("send", store_secret), secrets=[SECRET])),
    "mistakes the sender": (
        "arrives_once",
        "sender",
        create_harness(alter_incoming(lambda _: {"sender": Sender("bob")})),
    ),
    "replies to another chat": (
        "reply_reaches_the_chat",
        "just",
        create_harness(alter_incoming(lambda _: {"target": Target("group", "#x")})),
    ),
    "invents event ids": (
        "redelivery",
        "to get just",
        create_harness(alter_incoming(lambda _: {"event_id": next(unique_ids)})),
    ),
    "accepts a replayed webhook": (
        "redelivery",
        "to get just",
        create_harness(alter_incoming(lambda _: {"event_id": next(unique_ids)}), WEBHOOK),
    ),
    "receives its own message": (
        "own_messages",
        "to get just",
        create_harness(alter_incoming(lambda _: {"own": False, "sender": Sender("bot")}), {"echo": "own"}),
    ),
    "corrupts a press": ("button_press", "value", create_harness(alter_incoming(lambda _: {"value": "other"}))),
    "accepts a forged webhook": (
        "forged_webhook",
        "rejected",
        create_harness(stub_method("receiver.verify", True), WEBHOOK),
    ),
    "accepts an altered body": ("forged_webhook", "rejected", create_harness(None, WEBHOOK, signs_body=True)),
    "raises on an address": (
        "addresses",
        "no IndexError",
        create_harness(wrap_method("parse_target", lambda parse, target: parse("#" + target.split("#")[1]))),
    ),
    "has no canonical address": (
        "addresses",
        "canonical form",
        create_harness(wrap_method("format_target", lambda _, to: to.id + "x")),
    ),
    "raises on a payload": (
        "payloads",
        "no AttributeError",
        create_harness(wrap_method("receiver.translate", lambda read, raw: raw.get("id") and read(raw)), WEBHOOK),
    ),
    "raises on a header": (
        "webhook_payloads",
        "no IndexError",
        create_harness(
            wrap_method("receiver.verify", lambda check, sent: sent.headers["x-qa-secret"][0] and check(sent)), WEBHOOK
        ),
    ),
}


@pytest.mark.parametrize("defect", DEFECTS)
def test_suite_detects_defect(defect):
    test_name, expected_error, harness = DEFECTS[defect]
    with pytest.raises(ContractViolation, match=f"^expected [^\n]*?({expected_error})"):
        prove(harness, test_name)


def test_suite_detects_missing_delivery_report(monkeypatch):
    monkeypatch.setattr(context, "ENGINE_TIMEOUT_SECONDS", 0.0)
    with pytest.raises(ContractViolation, match="a delivery report"):
        prove(create_harness(None, {"delivery_reports": True}, report_delivery=do_nothing), "delivery_reports")


def test_every_contract_test_has_a_defect():
    all_capabilities = STREAMS | WEBHOOK | {"idempotency_window": 300}
    required = proofs_for(create_harness(None, all_capabilities, secrets=[SECRET], crowd_ping="@all"))
    assert required.keys() <= {test_name for test_name, _, _ in DEFECTS.values()}


def test_dialect_that_escapes_mass_mentions_passes():
    class MentionEscapingDialect(Dialect):
        crowd = re.compile("@(?=all)")

    def set_dialect(adapter):
        adapter.dialect = MentionEscapingDialect()

    prove(create_harness(set_dialect, crowd_ping="@all", convert_message=detect_pings), "no_crowd_pings")


def test_unknown_test_name_is_rejected():
    with pytest.raises(ValueError, match=r"name must be one of .*'text'.*, got 'txt'"):
        prove(create_harness(), "txt")


def test_undeclared_capability_has_no_test():
    assert proofs_for(create_harness(None, TEXT_ONLY | {"polls": True})).keys() - proofs_for(
        create_harness(None, TEXT_ONLY)
    ) == {"polls"}


@pytest.mark.parametrize(
    ("test_name", "member"),
    [
        ("retry_after", "throttle"),
        ("remote_url", "publish"),
        ("thread", "open_thread"),
        ("native_payloads", "native"),
        ("arrives_once", "say"),
    ],
)
def test_missing_harness_member_fails(test_name, member):
    with pytest.raises(AssertionError, match=f"needs `{member}`"):
        prove(create_harness(**{member: getattr(AdapterContract, member)}), test_name)
