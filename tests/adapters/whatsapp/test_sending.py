import pytest

from sendledger import File, InvalidMessage
from tests.adapters.whatsapp.fake_server import PHONE, TEMPLATE, build_status_webhook, create_error
from tests.support.engines import get_event_types
from tests.support.wait import wait_for_event, wait_for_status

TO = f"bot:+{PHONE}"
TWO_PARTS = "a" * 4000 + "\n\n" + "b" * 4000
FAILED = {"errors": [{"code": 131026, "title": "Message undeliverable"}]}


@pytest.mark.usefixtures("idle_clock")
async def test_status_after_restart_resolves_held_send(harness, sqlite_url):
    await harness.lose_answer()
    async with harness.engine(sqlite_url, timeout=0.4) as messages:
        id = (await messages.enqueue(TO, TWO_PARTS)).id
        await wait_for_event(messages, id, "held")
    async with harness.engine(sqlite_url) as messages:
        await harness.push(build_status_webhook(harness.server.posted[0], "sent"))
        state = await wait_for_status(messages, id, "sent")
    assert state.receipt.platform_ids == tuple(seen.id for seen in harness.server.posted) == ("wamid.0", "wamid.1")


async def test_status_before_resend_prevents_it(harness, sqlite_url):
    await harness.lose_answer()
    harness.server.fail(503, on="get_node", times=1000)  # Keeps the channel paused.
    async with harness.engine(sqlite_url) as messages:
        id = (await messages.enqueue(TO, "hello")).id
        await wait_for_status(messages, id, "unknown_after_send")
        await messages.state.resolve(id, sent=False)
        await harness.push(build_status_webhook(harness.server.posted[0], "delivered"))
        assert (await messages.state.get(id)).receipt.platform_ids == ("wamid.0",)
        await wait_for_status(messages, id, "sent")
    assert len(harness.server.posted) == 1


async def test_undeliverable_part_overrides_read_part(harness, sqlite_url, caplog):
    async with harness.engine(sqlite_url) as messages:
        sent = await messages.send(TO, TWO_PARTS)
        await harness.push(build_status_webhook(harness.server.posted[0], "failed", **FAILED))
        await harness.push(build_status_webhook(harness.server.posted[1], "read"))
        assert (await messages.state.get(sent)).delivery == "undeliverable"
    assert "131026 Message undeliverable" in caplog.text


async def test_duplicate_and_stale_statuses_are_ignored(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        sent = await messages.send(TO, "hello")
        for name in "delivered", "read", "delivered", "sent", "read", "delivered":
            await harness.push(build_status_webhook(harness.server.posted[0], name))
        assert (await get_event_types(messages, sent.id)).count("delivery_reported") == 2
        assert (await messages.state.get(sent)).delivery == "read"


async def test_only_template_is_sent_outside_service_window(harness, sqlite_url):
    harness.server.is_window_open = False
    async with harness.engine(sqlite_url) as messages:
        assert (await messages.send(TO, "hello")).failure.kind == "permission"
        assert (await messages.send(TO, native=TEMPLATE)).status == "sent"
        for text, native in ("lost", TEMPLATE), ("", TEMPLATE | {"to": "1"}), ("", {"type": "template"}):
            with pytest.raises(InvalidMessage, match="native payload"):
                await messages.send(TO, text, native=native)
    assert [seen.native["type"] for seen in harness.server.posted] == ["template"]


async def test_user_id_and_group_addressing(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        await messages.send("bot:US.77", "**hi** _you_")
        await messages.send("bot:group:Y2Fw==", "listen", attachments=[File(b"ID3", "a.mp3")])
    person, text, sound = (seen.native for seen in harness.server.posted)
    assert (person["recipient"], "to" in person, person["text"]["body"]) == ("US.77", False, "*hi* _you_")
    assert (text["recipient_type"], text["to"], sound["type"]) == ("group", "Y2Fw==", "audio")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (190, ("auth", True)),
        (131056, ("rate_limit", True)),
        (131026, ("not_found", True)),
        (133010, ("permission", True)),
        *((code, ("permission", True)) for code in (130472, 131020, 131037, 131044, 131045, 131063, 131064, 132068)),
        (131041, ("not_found", True)),
        (131000, ("transient", False)),
    ],
)
async def test_error_is_classified_by_code(harness, sqlite_url, code, expected):
    harness.server.fail(400, create_error(code))
    assert await harness.get_first_failure(sqlite_url) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected_type"),
    [
        ("orders.csv", b"a,b", "document"),
        ("loop.gif", b"GIF89a", "document"),
        ("photo.webp", b"RIFF", "document"),
        ("archive.zip", b"PK", "document"),
        ("sound.wav", b"RIFF", "document"),
        ("music.ogg", b"OggS" + bytes(24) + b"\x01vorbis", "document"),
        ("large.png", bytes((5 << 20) + 1), "document"),
        ("small.png", bytes(10), "image"),
        ("sound.m4a", b"ftyp", "audio"),
        ("speech.opus", b"OggS" + bytes(24) + b"OpusHead", "audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_file_is_sent_as_a_type_that_meta_accepts(harness, sqlite_url, name, content, expected_type):
    async with harness.engine(sqlite_url) as messages:
        result = await messages.send(TO, attachments=[File(content, name)])
        assert "unit_replaced" not in await get_event_types(messages, result.id)
    [seen] = harness.server.posted
    assert (seen.native["type"], seen.file) == (expected_type, content)
    assert seen.native[expected_type].get("filename") == (name if expected_type == "document" else None)


async def test_removal_of_a_replaced_reaction_keeps_the_newer_one(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        sent = await messages.send(TO, "hello")
        await messages.add_reaction(sent, "👀")
        await messages.add_reaction(sent, "👍")
        await messages.remove_reaction(sent, "👀")
    assert list(harness.server.posted[0].reactions) == ["👍"]
