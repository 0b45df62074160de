import random
from datetime import datetime

import pytest

from sendledger import Broadcast, Followup, InvalidInput, Messages, NotFound, Reply
from sendledger.domain.event_registry import EVENT_TYPES
from sendledger.messages.admin.event_labels import LABELS
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.projections import block_index, search
from tests.messages.inbound.bots import Bot
from tests.projections.test_query_plans import find_table_scans
from tests.support.engines import Clock, create_qa, create_rejection
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

RELATIONS = {"system": None, "reply": Reply("1"), "followup": Followup("elsewhere"), "broadcast": Broadcast()}


async def list_all_pages(state, newest_first, **filters):
    matches, cursor = [], "before" if newest_first else "after"
    while page := await state.list(limit=7, newest_first=newest_first, **filters):
        matches += page
        filters[cursor] = page[-1].position
    return matches


async def test_pagination_returns_exactly_the_matches_despite_clock_jumps(database_url, monkeypatch):
    for module in (search, block_index):
        monkeypatch.setattr(module, "BLOCK_SIZE", 4)
    monkeypatch.setattr(search, "_FIRST_BLOCK_PAGE_SIZE", 2)
    clock, rng = Clock(), random.Random(1)
    messages, created = MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=clock), []
    for number in range(60):
        clock.jump(rng.choice([100, 100, 100, -250]))
        fields = {"to": f"qa:{rng.choice('ab')}", "tag": rng.choice("xy"), "key": f"k{number}"}
        fields |= {"relation": rng.choice(list(RELATIONS)), "status": rng.choice(["pending", "cancelled"])}
        options = {"key": fields["key"], "tags": [fields["tag"]], "relation": RELATIONS[fields["relation"]]}
        id = (await messages.enqueue(fields["to"], "hi", **options)).id
        state = await (messages.state.cancel if fields["status"] == "cancelled" else messages.state.get)(id)
        created.append((id, state.accepted_at, fields))
    for _ in range(40):
        _, at, fields = rng.choice(created)
        filters = dict(rng.sample(sorted(fields.items()), rng.randint(0, 2)))
        times = dict(rng.sample([("since", at - 300), ("until", at + 300)], rng.randint(0, 2)))
        since, until = times.get("since", 0), times.get("until", 1e12)
        expected = [
            id
            for id, accepted_at, attributes in created
            if filters.items() <= attributes.items() and since <= accepted_at < until
        ]
        newest_first = rng.random() < 0.5
        matches = [summary.id for summary in await list_all_pages(messages.state, newest_first, **filters, **times)]
        assert matches == (expected[::-1] if newest_first else expected), (filters, times)
    cancelled = sum(fields["status"] == "cancelled" for _, _, fields in created)
    assert await messages.state.counts() == {"pending": 60 - cancelled, "cancelled": cancelled}


async def test_platform_id_finds_both_directions_and_timelines_link_them(database_url):
    async with Bot(database_url) as bot:
        update = bot.platform.say("ann", "hi")
        [inbound], [shown] = await bot.wait_until_finished(1), await bot.wait_for_posts(1)
    [reply] = await bot.state.list(platform_id=shown.id)
    assert [summary.id for summary in await bot.state.list(platform_id=update.message, to="qa:ann")] == [inbound.id]
    assert [summary.id for summary in await bot.state.list(direction="inbound", relation="message")] == [inbound.id]
    assert (await bot.state.timeline(reply.id)).cause.id == inbound.id
    timeline = await bot.state.timeline(inbound.id)
    assert [reply.text for reply in timeline.replies] == ["re: hi"]
    assert (timeline.steps[0].text, timeline.steps[-1].words) == ("hi", "The handler finished")


async def test_timeline_has_each_live_edit_and_the_finals_tag_is_indexed(start):
    messages = await start(channel := create_qa(preview_interval=0.001))
    async with messages.live("qa:ann", key="k") as live:
        for chunk, full_text in (("One", "One"), (" two", "One two")):
            await live.append(chunk)
            await wait_until(lambda full_text=full_text: channel.platform.texts() == [full_text])
        await live.finish(tags=["late"])
    steps = (await messages.state.timeline("k")).steps
    assert [step.text for step in steps if step.type in ("preview_started", "preview_edited")] == ["One", "One two"]
    assert [summary.key for summary in await messages.state.list(tag="late")] == ["k"]
    assert (await messages.state.verify()).ok


async def test_find_returns_past_states_and_steps_have_the_actor(start):
    messages = await start(channel := create_qa(), runtime=(clock := Clock()))
    channel.platform.fail(create_rejection("permission"))
    await messages.send("qa:ann", "hi", key="k")
    clock.jump(100)
    await messages.state.cancel("k", by="ann")
    assert (await messages.state.find("k", version=1)).status == "pending"
    assert (await messages.state.find("k", at=clock.now() - 50)).status == "failed"
    assert [(step.status, step.by) for step in (await messages.state.timeline("k")).steps if step.by] == [
        ("cancelled", "ann")
    ]
    with pytest.raises(NotFound):
        await messages.state.find("k", at=clock.now() - 500)


def test_every_message_event_has_a_label():
    assert {topic for topic in EVENT_TYPES if topic.startswith(("outbound.", "inbound."))} <= LABELS.keys()


@pytest.mark.parametrize(
    "filters",
    [
        {"statsu": "sent"},
        {"relation": "replay"},
        {"since": datetime.fromisoformat("2020-01-01")},
        {"limit": -1},
        {"key": "\ud800"},
    ],
)
async def test_invalid_filter_is_rejected(sqlite_url, filters):
    with pytest.raises(InvalidInput):
        await Messages(sqlite_url).state.list(**filters)


@pytest.mark.parametrize(
    ("filters", "index_lookups"),
    [
        ({"to": "qa:ann"}, ["_session (session=?", "_routed_from (routed_from=?"]),
        ({"to": "qa:ann", "status": "failed", "tag": "t"}, ["_session (session=?", "_routed_from (routed_from=?"]),
        ({"key": "k"}, ["_key (key=?"]),
        ({"tag": "t"}, ["_tag (tag=? AND position>", "_id (id=?"]),
        ({"platform_id": "1"}, ["_receipt_index_platform_id (platform_id=?", "_platform_id (platform_id=?"]),
        ({"status": "failed"}, ["_status (status=?"]),
    ],
)
async def test_each_search_uses_its_index(sqlite_url, plans, filters, index_lookups):
    state = Messages(sqlite_url).state
    await state.counts()
    await state.list(**filters)
    searches = [" ".join(steps) for text, steps in plans.items() if "FROM sendledger_history" in text]
    assert [lookup in steps for lookup, steps in zip(index_lookups, searches, strict=True)] == [True] * len(
        index_lookups
    ), searches
    assert find_table_scans(plans) == []


async def test_channel_filter_matches_only_that_channel(database_url):
    messages = Messages(database_url, {"one": create_qa(), "two": create_qa()})
    ids = {name: (await messages.enqueue(f"{name}:a", "hi")).id for name in ("one", "two")}
    for name, id in ids.items():
        assert [summary.id for summary in await messages.state.list(channel=name)] == [id]
    assert await messages.state.list(channel="three") == []


async def test_sender_filter_finds_direct_and_group_messages_of_one_channel(database_url):
    async with Bot(database_url) as bot:
        for chat, sender in (("ann", "ann"), ("#team", "bob"), ("#team", "ann")):
            bot.platform.say(chat, "hi", sender=sender)
        direct, _, in_group = await bot.wait_until_finished(3)
    assert [summary.id for summary in await bot.state.list(sender="qa:ann")] == [direct.id, in_group.id]
    assert [summary.id for summary in await bot.state.list(sender="qa:ann", to="qa:#team")] == [in_group.id]
    assert await bot.state.list(sender="other:ann") == []
    with pytest.raises(InvalidInput, match="sender must have the form channel:id, such as tg:12345, got 'ann'"):
        await bot.state.list(sender="ann")
    with pytest.raises(InvalidInput, match="the sender 'qa:ann' is not on the channel 'other'"):
        await bot.state.list(sender="qa:ann", channel="other")
