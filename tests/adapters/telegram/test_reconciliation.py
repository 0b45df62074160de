"""Reconciliation by message id, through the engine and against the fake server."""

import asyncio

import pytest

from sendledger import File, Poll
from sendledger.adapters.support import id_search
from sendledger.store.runtime import Runtime
from tests.support.wait import wait_until

PRIVATE_CHAT, SUPERGROUP = 5, -1001234567890
PNG = b"\x89PNG picture"
REPLY_KEYBOARD = {"reply_markup": {"keyboard": [["Yes"]]}}
PROBE = "editMessageLiveLocation"


def fail_next_send(server, *, posted, method="sendMessage", **fault):
    server.fail(502, body="Bad Gateway", posted=posted, method=method, **fault)


def list_placeholders(server):
    return [fields for fields in server.calls("sendMessage") if fields["text"].startswith("… ")]


async def list_event_types(messages, id):
    return [entry.type for entry in await messages.state.history(id)]


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize("is_first_message", [True, False])
@pytest.mark.parametrize("address", [f"{PRIVATE_CHAT}", f"{SUPERGROUP}", f"{SUPERGROUP}/7", "-42"])
async def test_an_interrupted_send_appears_once(server, messages, address, is_first_message, posted):
    chat, expected = int(address.partition("/")[0]), [] if is_first_message else ["Earlier"]
    server.configure_ids(chat, next_id=20, max_gap=3, seed=1)
    for text in expected:
        await messages.send(f"tg:{address}", text)
    fail_next_send(server, posted=posted)

    result = await messages.send(f"tg:{address}", "A **bold** & `<code>`\tend ")

    assert result.status == "sent"
    assert [text.split() for text in server.texts(chat)] == [
        *([text] for text in expected),
        ["A", "bold", "&", "<code>", "end"],
    ]
    assert result.receipt.primary_id == str(server.messages(chat)[-1]["message_id"])
    assert (await messages.state.get(result.id)).attempts == (1 if posted else 2)
    assert all(fields["disable_notification"] for fields in list_placeholders(server))


async def test_a_posted_message_is_found_before_its_late_arrival_window_ends(server, create_messages):
    async with create_messages(timeout=3600) as messages:
        await messages.send("tg:5", "Earlier")
        fail_next_send(server, posted=True)
        result = await messages.send("tg:5", "Hello")
        assert (await list_event_types(messages, result.id))[3:8] == [
            *("outcome_unknown", "check_deferred", "placeholder_started", "placeholder_removed", "found")
        ]
    assert server.texts(5) == ["Earlier", "Hello"]
    assert len(list_placeholders(server)) == 1


async def test_a_request_that_takes_effect_after_the_first_check_is_not_repeated(server, create_messages):
    async with create_messages(timeout=2.0) as messages:
        fail_next_send(server, posted=False)
        id = await messages.enqueue("tg:5", "Hello")

        async def has_checked():
            return "check_deferred" in await list_event_types(messages, id)

        await wait_until(has_checked)
        server.call_as_other_program("sendMessage", chat_id=5, text="Hello")
        assert (await messages.wait(id)).status == "sent"
    assert server.texts(5) == ["Hello"]


async def test_a_later_message_bounds_the_range_without_a_placeholder(server, create_messages):
    async with create_messages(backoff=1.0) as messages:
        await messages.send("tg:5", "Earlier")
        fail_next_send(server, posted=False, chat=5)
        sending = asyncio.ensure_future(messages.send("tg:5", "Hello"))
        while not sending.done():
            await messages.send("tg:6", "Traffic")
            await asyncio.sleep(0.02)
        assert sending.result().status == "sent"
    assert server.texts(5) == ["Earlier", "Hello"]
    assert not list_placeholders(server)


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize(
    ("method", "is_applied"), [("sendMessage", True), ("sendMessage", False), ("deleteMessage", False)]
)
async def test_a_placeholder_with_an_unknown_outcome_is_removed(server, messages, posted, method, is_applied):
    await messages.send("tg:5", "Earlier")
    fail_next_send(server, posted=posted)
    fail_next_send(server, posted=is_applied, method=method, times=id_search.MAX_TRIES if method[0] == "d" else 1)
    assert (await messages.send("tg:5", "Hello")).status == "sent"
    assert server.texts(5) == ["Earlier", "Hello"]


@pytest.mark.parametrize("posted", [True, False])
async def test_only_the_interrupted_part_of_a_long_message_is_reconciled(server, messages, posted):
    paragraphs = [letter * 3000 for letter in "abc"]
    fail_next_send(server, posted=posted, skip=1)
    result = await messages.send("tg:5", "\n\n".join(paragraphs))
    assert server.texts(5) == paragraphs
    assert result.receipt.platform_ids == tuple(str(message["message_id"]) for message in server.messages(5))


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize(
    ("method", "text", "options"),
    [
        ("sendPhoto", "", {"attachments": [File(PNG, "a.png")]}),
        ("sendDocument", "The *caption*", {"attachments": [File(b"text", "a.txt")]}),
        ("sendPoll", "", {"poll": Poll("Lunch?", ("Yes", "No"))}),
        ("sendMessage", "The probe reports this as foreign", {"native": REPLY_KEYBOARD}),
    ],
)
async def test_other_content_appears_once(server, messages, posted, method, text, options):
    await messages.send("tg:5", "Earlier")
    fail_next_send(server, posted=posted, method=method)
    assert (await messages.send("tg:5", text, **options)).status == "sent"
    assert len(server.messages(5)) == 2


async def test_an_absent_video_in_a_group_is_held_since_telegram_may_postpone_it(server, messages):
    fail_next_send(server, posted=False, method="sendVideo")
    result = await messages.send(f"tg:{SUPERGROUP}", "", attachments=[File(b"video", "a.mp4")])
    assert result.status == "unknown"
    assert not server.messages(SUPERGROUP)


async def test_interrupted_sends_in_several_topics_get_their_own_receipts(server, messages):
    await messages.send(f"tg:{SUPERGROUP}", "Earlier")
    for posted in (True, False, True):
        fail_next_send(server, posted=posted)
    results = await asyncio.gather(*(messages.send(f"tg:{SUPERGROUP}/{topic}", "Same") for topic in (70, 80, 90)))
    ids_by_topic = {item["message_thread_id"]: str(item["message_id"]) for item in server.messages(SUPERGROUP)[1:]}
    assert server.texts(SUPERGROUP) == ["Earlier", "Same", "Same", "Same"]
    assert [result.receipt.primary_id for result in results] == [ids_by_topic[topic] for topic in (70, 80, 90)]


@pytest.mark.parametrize("posted", [True, False])
async def test_a_preview_with_an_unknown_outcome_is_removed(server, messages, posted):
    fail_next_send(server, posted=posted)
    async with messages.live("tg:5") as live:
        await live.append("Hello")
        await wait_until(lambda: not server.faults)
    await messages.until_idle()
    assert server.texts(5) == ["Hello"]


async def test_an_anchored_send_leaves_no_placeholder(server, messages):
    fail_next_send(server, posted=True)
    assert (await messages.send("tg:5", "Hello", anchored=True)).status == "sent"
    assert server.texts(5) == ["Hello"]


async def test_another_programs_message_is_not_taken_for_the_unit(server, messages):
    await messages.send("tg:5", "Earlier")
    server.call_as_other_program("sendMessage", chat_id=5, text="Backup finished")
    fail_next_send(server, posted=False)
    result = await messages.send("tg:5", "Hello")
    assert result.status == "unknown"
    assert (await messages.state.get(result.id)).is_held
    assert server.texts(5) == ["Earlier", "Backup finished"]
    assert len(list_placeholders(server)) <= 2


@pytest.mark.parametrize("posted", [True, False])
async def test_another_programs_older_messages_are_excluded_by_their_date(server, messages, posted):
    await messages.send("tg:5", "Earlier")
    for day in range(20):
        server.call_as_other_program("sendMessage", chat_id=5, text=f"Backup {day}")
        server.messages(5)[-1]["date"] -= 600
    fail_next_send(server, posted=posted)
    assert (await messages.send("tg:5", "Hello")).status == "sent"
    assert server.texts(5)[-2:] == ["Backup 19", "Hello"]


async def test_an_older_message_with_the_same_text_is_not_taken_for_the_unit(server, messages):
    server.call_as_other_program("sendMessage", chat_id=5, text="Hello")
    server.messages(5)[-1]["date"] -= 600
    fail_next_send(server, posted=False)
    assert (await messages.send("tg:5", "Hello")).status == "unknown"


async def test_the_probe_does_not_move_a_live_location(server, messages):
    server.call_as_other_program("sendLocation", chat_id=5, latitude=10, longitude=20, live_period=600)
    before = dict(server.messages(5)[0])
    fail_next_send(server, posted=False)
    await messages.send("tg:5", "Hello")
    assert server.calls(PROBE)
    assert server.messages(5)[0] == before


@pytest.mark.parametrize(
    ("status", "description"),
    [(404, "Not Found"), (400, "Bad Request: something new"), (400, "Bad Request: message to edit not found")],
)
async def test_a_probe_that_stops_working_holds_the_message(server, messages, status, description):
    await messages.send("tg:5", "Earlier")
    server.fail(status, description, method=PROBE, times=10**6)
    fail_next_send(server, posted=True)
    assert (await messages.send("tg:5", "Hello")).status == "unknown"
    assert (await messages.send("tg:5", "Next")).status == "sent"
    assert server.texts(5) == ["Earlier", "Hello", "Next"]


async def test_a_deleted_control_message_is_replaced_by_the_placeholder(server, messages):
    await messages.send("tg:5", "Earlier")
    server.chats.get(5).messages.clear()
    fail_next_send(server, posted=False)
    assert (await messages.send("tg:5", "Hello")).status == "sent"
    assert server.texts(5) == ["Hello"]


@pytest.mark.parametrize("posted", [True, False])
async def test_the_number_of_probes_is_bounded(server, create_messages, monkeypatch, posted):
    monkeypatch.setattr(id_search, "MAX_PROBES_PER_CHECK", 20)
    async with create_messages() as messages:
        await messages.send(f"tg:{SUPERGROUP}", "Earlier")
        server.configure_ids(SUPERGROUP, next_id=10**6)
        fail_next_send(server, posted=posted)
        result = await messages.send(f"tg:{SUPERGROUP}", "Hello")
    assert result.status == ("sent" if posted else "unknown")
    assert server.texts(SUPERGROUP) == ["Earlier", "Hello"][: 1 + posted]
    assert len(server.calls(PROBE)) < 60


async def test_ids_that_the_ledger_accounts_for_are_not_probed(server, create_messages):
    messages = create_messages()

    @messages.on_message
    async def ignore_message(inbound):
        pass

    async with messages:
        await messages.send("tg:5", "Earlier")
        fail_next_send(server, posted=False, chat=5, stall=0.3)
        sending = asyncio.ensure_future(messages.send("tg:5", "Hello"))
        await wait_until(lambda: not server.faults)
        for chat in range(100, 130):
            server.say(chat, "Hi")
            await messages.send(f"tg:{chat}", "Traffic")
        assert (await sending).status == "sent"
    assert len(server.calls(PROBE)) < 45


async def test_reconciliation_can_be_turned_off(server, create_messages):
    async with create_messages(reconcile=False) as messages:
        fail_next_send(server, posted=True)
        assert (await messages.send("tg:5", "Hello")).status == "unknown"
        assert messages.channels["tg"].capabilities.guarantee == "at_most_once"
    assert not server.calls(PROBE)


@pytest.mark.parametrize("method", [PROBE, "deleteMessage"])
async def test_a_rate_limit_during_a_search_delays_only_its_chat(server, messages, method):
    await messages.send("tg:-42", "Earlier")
    fail_next_send(server, posted=True)
    server.fail(429, method=method, retry_after=3600)
    id = await messages.enqueue("tg:-42", "Hello")

    async def has_recorded_rate_limit():
        types = await list_event_types(messages, id)
        return not server.faults and types[-1] in ("check_deferred", "check_unresolved")

    await wait_until(has_recorded_rate_limit)
    await messages.enqueue("tg:6", "Other")
    await wait_until(lambda: server.texts(6) == ["Other"])


@pytest.mark.parametrize(("status", "description"), [(502, None), (429, None), (401, None), (400, "Logged out")])
async def test_a_search_continues_after_a_temporary_failure_of_a_probe(server, messages, status, description):
    await messages.send("tg:5", "Earlier")
    fail_next_send(server, posted=True)
    server.fail(status, description, method=PROBE)
    id = await messages.enqueue("tg:5", "Hello")

    async def is_found():
        return "found" in await list_event_types(messages, id)

    await wait_until(is_found)
    assert server.texts(5) == ["Earlier", "Hello"]


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize(("earlier_chat", "chat"), [(SUPERGROUP, "@news"), ("@news", SUPERGROUP), ("@news", "@news")])
async def test_a_chats_name_and_id_share_their_known_messages(server, messages, earlier_chat, chat, posted):
    server.configure(SUPERGROUP, name="@news")
    await messages.send(f"tg:{earlier_chat}", "Hello")
    fail_next_send(server, posted=posted)
    server.fail(502, method="getChat")
    assert (await messages.send(f"tg:{chat}", "Hello")).status == "sent"
    assert server.texts(SUPERGROUP) == ["Hello", "Hello"]


@pytest.mark.parametrize(("skip", "posted"), [(0, False), (1, False), (1, True)])
async def test_an_interrupted_send_to_a_migrated_group_appears_once(server, messages, skip, posted):
    server.configure(-42, migrated_to=SUPERGROUP)
    await messages.send("tg:-42", "Hello")
    fail_next_send(server, posted=posted, skip=skip)  # The first request goes to the old id.
    assert (await messages.send("tg:-42", "Hello")).status == "sent"
    assert server.texts(SUPERGROUP) == ["Hello", "Hello"]


async def test_a_send_that_may_precede_the_migration_is_not_repeated(server, messages):
    await messages.send("tg:-42", "Earlier")
    fail_next_send(server, posted=True, stall=0.2)
    id = await messages.enqueue("tg:-42", "Hello")
    await wait_until(lambda: "Hello" in server.texts(-42))
    server.configure(-42, migrated_to=SUPERGROUP)
    await messages.wait(id)
    assert (server.texts(-42), server.texts(SUPERGROUP)) == (["Earlier", "Hello"], [])


async def test_an_unquoted_message_in_a_migrated_group_can_be_edited(server, messages, monkeypatch):
    monkeypatch.setattr("tests.support.telegram_server.threads._resolve_parent", lambda chat, reply: None)
    server.configure(-42, migrated_to=SUPERGROUP)
    await messages.send("tg:-42", "Earlier")
    fail_next_send(server, posted=True, skip=1)
    result = await messages.send("tg:-42", "Hello")
    await messages.edit(result.id, "Edited")
    assert server.texts(SUPERGROUP) == ["Earlier", "Edited"]


async def hold_posted_message(server, messages, text):
    """Return the id of a message that is in the chat, and is held because its probe got an unrecognised response."""
    fail_next_send(server, posted=True)
    server.fail(400, "Bad Request: something new", method=PROBE)
    result = await messages.send("tg:5", text)
    assert result.status == "unknown"
    return result.id


@pytest.mark.parametrize("command", ["resolve", "cancel", None])
async def test_an_equal_message_without_a_receipt_is_not_taken_for_the_unit(server, messages, command):
    id = await hold_posted_message(server, messages, "OK")
    if command == "resolve":
        await messages.state.resolve(id, sent=True)
    elif command == "cancel":
        await messages.state.cancel(id)
    fail_next_send(server, posted=False)
    assert (await messages.send("tg:5", "OK")).status == "unknown"
    assert server.texts(5) == ["OK"]


@pytest.mark.parametrize("posted", [True, False])
async def test_a_held_message_with_another_text_does_not_hold_the_next(server, messages, posted):
    await hold_posted_message(server, messages, "First")
    fail_next_send(server, posted=posted)
    assert (await messages.send("tg:5", "Second")).status == "sent"
    assert server.texts(5) == ["First", "Second"]


async def test_a_rejected_attempt_with_the_same_text_does_not_hold_the_next(server, messages):
    server.fail(403, "Forbidden: bot was blocked by the user", method="sendMessage")
    assert (await messages.send("tg:5", "OK")).status == "failed"
    fail_next_send(server, posted=True)
    assert (await messages.send("tg:5", "OK")).status == "sent"
    assert server.texts(5) == ["OK"]


async def test_an_id_that_an_operator_mistypes_does_not_hide_the_unit(server, messages):
    id = await hold_posted_message(server, messages, "First")
    next_id = server.messages(5)[-1]["message_id"] + 100
    await messages.state.resolve(id, sent=True, platform_id=str(next_id))
    server.configure_ids(5, next_id=next_id)
    fail_next_send(server, posted=True)
    assert (await messages.send("tg:5", "Second")).status == "sent"
    assert server.texts(5) == ["First", "Second"]


async def test_cleanup_does_not_delete_an_equal_preview_whose_response_is_pending(server, create_messages):
    async with create_messages(timeout=3.0) as messages:
        # The first probe is slow, so that the second preview is posted during the cleanup's check.
        server.fail(method=PROBE, delay=0.5)
        fail_next_send(server, posted=False)
        async with messages.live("tg:5") as live:
            await live.progress("Thinking")
            await wait_until(lambda: server.calls("sendMessage"))
            await live.cancel()
        async with messages.live("tg:5") as live:
            server.fail(method="sendMessage", stall=1.5)
            await live.progress("Thinking")
            await wait_until(lambda: server.texts(5))
            preview_id = server.messages(5)[0]["message_id"]
            await live.finish("Answer")
        await messages.until_idle()
    assert [(item["message_id"], item["text"]) for item in server.messages(5)] == [(preview_id, "Answer")]


async def test_equal_lost_previews_are_all_removed(server, messages):
    async with messages.live("tg:5") as first, messages.live("tg:5") as second:
        for live in (first, second):
            fail_next_send(server, posted=True)
            await live.progress("Thinking")
            await wait_until(lambda: not server.faults)
        await asyncio.gather(first.cancel(), second.cancel())
    await wait_until(lambda: not server.texts(5))


async def test_a_message_that_cannot_be_read_is_not_taken_for_the_unit(server, messages, monkeypatch):
    # Telegram drops a reply to the first message of a supergroup.
    monkeypatch.setattr("tests.support.telegram_server.threads._resolve_parent", lambda chat, reply: None)
    server.say(SUPERGROUP, "The group was created")
    fail_next_send(server, posted=False)
    assert (await messages.send(f"tg:{SUPERGROUP}", "Hello", native=REPLY_KEYBOARD)).status == "unknown"


@pytest.mark.parametrize(("other_message_count", "status"), [(0, "sent"), (1, "unknown")])
async def test_an_unquoted_own_message_counts_only_as_the_sole_candidate(
    server, messages, monkeypatch, other_message_count, status
):
    monkeypatch.setattr("tests.support.telegram_server.threads._resolve_parent", lambda chat, reply: None)
    await messages.send("tg:5", "Earlier")
    for _ in range(other_message_count):
        server.call_as_other_program("sendMessage", chat_id=5, text="Backup finished")
    fail_next_send(server, posted=True)
    assert (await messages.send("tg:5", "Hello")).status == status
    assert server.texts(5).count("Hello") == 1


async def test_repeatedly_lost_placeholders_are_all_removed(server, messages):
    await messages.send("tg:5", "Earlier")
    fail_next_send(server, posted=True, times=4)
    assert (await messages.send("tg:5", "Hello")).status == "sent"
    assert server.texts(5) == ["Earlier", "Hello"]


async def test_a_date_does_not_bound_the_range_after_a_reboot(server, messages, monkeypatch):
    """The wall clock was set back, so a message that follows the unit seems to precede its attempt."""
    fail_next_send(server, posted=True, stall=0.5)
    sending = asyncio.ensure_future(messages.send("tg:5", "Hello"))
    await wait_until(lambda: server.texts(5))
    monkeypatch.setattr(Runtime, "get_boot_id", lambda self: "after the reboot")
    server.call_as_other_program("sendMessage", chat_id=5, text="Backup finished")
    for message in server.messages(5):
        message["date"] -= 600
    assert (await sending).status == "unknown"
    assert server.texts(5) == ["Hello", "Backup finished"]
