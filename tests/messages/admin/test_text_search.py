"""The `text` and `outcome` filters, which read deferred projections."""

import json
import random
from datetime import timedelta

import pytest

from sendledger import File, InvalidInput, Messages, Poll, StoreUnavailable
from sendledger.domain.limits import MAX_TEXT_BYTES
from sendledger.messages.admin import bulk_commands
from sendledger.messages.injection import MessagesWithRuntime
from sendledger.projections import outcome_index
from sendledger.store.backends.postgres import full_text as postgres_full_text
from sendledger.store.backends.sqlite import full_text as sqlite_full_text
from tests.messages.admin.test_residue import ADDRESS, TEXT, find_residue  # noqa: F401
from tests.messages.admin.test_search import list_all_pages
from tests.messages.admin.test_staged import stage_messages
from tests.messages.inbound.bots import Bot
from tests.store.helpers import open_store, run_sql
from tests.support.engines import Clock, create_qa, create_rejection

pytestmark = pytest.mark.both_databases

MATCHES_AND_MISMATCHES = {
    "Your Refund of 100 EUR": (
        ["refund", "eur 100", '"100 eur"', "“100 eur”", '"of 100'],
        ['"eur 100"', "fund", "refund x"],
    ),
    "Crème BRÛLÉE, Straße, Łódź, İstanbul": (["creme brulee", "STRASSE", "lodz", "istanbul"], ["cream"]),
    "ПРИВЕТ, ΟΔΟΣ": (["привет", "οδός"], ["прив"]),
    "مَرْحَبًا שָׁלוֹם": (["مرحبا", "שלום"], ["حب"]),
    "किताब पढ़ो": (["किताब"], ["कातिब"]),
    "请**确认**您的订单A17": (["订单", "单", "请确认您", "订单a17", "a17"], ["单订", "请您"]),
    "東京でコーヒーを飲む": (["東京", "京", "ｺｰﾋｰ", "飲む"], ["京東", "コーピー"]),
    "ขอบคุณมากครับ": (["ขอบคุณ", "มาก", "คุ"], ["คณ"]),
    "서울에서 만나요": (["서울", "에서"], ["울서"]),
    "un**believ**able _one_ [click here](https://example.com/docs) now 2*3": (
        ["unbelievable", "one", '"click here now"', "example.com/docs", "3"],
        ["com.example"],
    ),
    "Acme™ co\u00adoperates 👍🏽": (["acme", "cooperates", "👍"], ["👎"]),
    "🇩🇪🇫🇷 1️⃣ ❤️ 👨‍👩‍👧": (["🇩🇪", "🇫🇷", "1", "❤", "👨‍👩‍👧"], ["🇪🇫", "🇮🇹"]),
    "Ann.Lee+shop@Example.org paid ٤٢٧ or ४५६ on +49 30-1234": (
        ["ann.lee+shop@example.org", "lee", "427", "٤٢٧", "456", '"+49 30 1234"'],
        ["ann@example.org", "42"],
    ),
    "this AND NOT that's near": (
        ["NOT", "AND*", "that's", "(this)", "^near:*", "-this", "'this' & !not\\"],
        ["this OR x"],
    ),
}


@pytest.fixture
def messages(database_url):
    return Messages(database_url, {"qa": create_qa()})


async def list_keys(messages, **filters):
    return [summary.key for summary in await messages.state.list(**filters)]


async def test_words_and_phrases_match_in_every_script(messages):
    for index, text in enumerate(MATCHES_AND_MISMATCHES):
        await messages.enqueue("qa:ann", text, key=str(index))
    for index, (matches, mismatches) in enumerate(MATCHES_AND_MISMATCHES.values()):
        expected = {query: [str(index)] for query in matches} | {query: [] for query in mismatches}
        assert {query: await list_keys(messages, text=query) for query in expected} == expected
    assert (await messages.state.verify()).ok


@pytest.mark.parametrize(
    ("text", "error"), [("", "got ''"), ('"" *', "a letter"), ("a" * 513, "got 513"), (7, "got 7")]
)
async def test_invalid_text_is_rejected(messages, text, error):
    with pytest.raises(InvalidInput, match=f"text must .*{error}"):
        await messages.state.list(text=text)


async def test_attachment_names_polls_and_live_finals_are_indexed(start):
    messages = await start(create_qa())
    await messages.send("qa:ann", "caption", key="file", attachments=[File(b"data", name="invoice_2027.pdf")])
    await messages.send("qa:ann", key="poll", poll=Poll("Lunch today?", ("Pizza", "Sushi")))
    async with messages.live("qa:ann", key="live") as live:
        await live.append("draft")
        assert await list_keys(messages, text="answer") == []
        await live.finish("answer")
    expected = {"caption invoice": ["file"], "2027.pdf": ["file"], "lunch sushi": ["poll"], "answer": ["live"]}
    expected |= {'"pizza sushi"': [], "draft": []}
    assert {text: await list_keys(messages, text=text) for text in expected} == expected


async def test_edited_message_is_found_by_its_first_and_its_current_text(database_url):
    async def list_ids(text):
        return [summary.id for summary in await bot.state.list(text=text)]

    async with Bot(database_url) as bot:
        original = await bot.send("qa:ann", "first")
        second = await bot.edit(original, "second")
        assert await list_ids("second") == [original.id, second.id]
        third = await bot.edit(original, "third")
        bot.platform.fail(create_rejection("permission"), method="edit")
        failed = await bot.edit(original, "fourth")
        bot.platform.edit(bot.platform.say("bob", "tpyo"), "typo")
        inbound, inbound_edit = await bot.wait_until_finished(2)
    expected = {"first": [original.id], "second": [second.id], "third": [original.id, third.id], "fourth": [failed.id]}
    expected["typo"] = [inbound.id, inbound_edit.id]
    for _ in range(2):
        assert {text: await list_ids(text) for text in expected} == expected
        assert (await bot.state.verify()).ok
        await bot.state.rebuild()


async def test_phrases_are_exact_beyond_the_limits_of_a_tsvector(messages):
    generator = random.Random(1)
    texts = {
        "repetitive": "the cat " * 300 + "the end",
        "long": " ".join(map(str, range(17_000))),
        "largest": "".join(chr(generator.randrange(0x4E00, 0x9FFF)) for _ in range(MAX_TEXT_BYTES // 3)),
    }
    for key, text in texts.items():
        await messages.enqueue("qa:ann", text, key=key)
    expected = {'"the end"': ["repetitive"], '"cat end"': [], '"16998 16999"': ["long"], '"16999 16998"': []}
    expected[texts["largest"][50_000:50_004]] = ["largest"]
    assert {text: await list_keys(messages, text=text) for text in expected} == expected


@pytest.mark.parametrize("max_sorted_matches", [3, 1000])
async def test_pages_of_combined_filters_have_exactly_the_matches(database_url, monkeypatch, max_sorted_matches):
    monkeypatch.setattr(outcome_index, "MAX_SORTED_MATCHES", max_sorted_matches)
    monkeypatch.setattr(postgres_full_text, "BUCKET_BITS", (3, 5))
    generator, created = random.Random(1), []
    messages = Messages(database_url, {"qa": create_qa()})
    for number in range(80):
        fields = {"to": f"qa:{generator.choice('ab')}", "tag": generator.choice("xy"), "key": f"k{number}"}
        fields["text"] = generator.choice(["common"] * 5 + ["rare"])
        id = (await messages.enqueue(fields["to"], fields["text"], key=fields["key"], tags=[fields["tag"]])).id
        if generator.random() < 0.5:
            await messages.state.cancel(id)
            fields |= {"outcome": "cancelled", "status": "cancelled"}
        created.append((id, fields))
    for _ in range(30):
        _, fields = generator.choice(created)
        required = generator.choice([name for name in ("text", "outcome") if name in fields])
        filters = dict(generator.sample(sorted(fields.items()), generator.randint(0, 2))) | {required: fields[required]}
        expected = [id for id, attributes in created if filters.items() <= attributes.items()]
        newest_first = generator.random() < 0.5
        matches = [summary.id for summary in await list_all_pages(messages.state, newest_first, **filters)]
        assert matches == (expected[::-1] if newest_first else expected), filters


async def test_outcome_filters_find_a_failure_that_was_retried_later(start):
    messages = await start(channel := create_qa(), runtime=(clock := Clock()))
    await messages.enqueue("qa:ann", "hi", key="scheduled", send_at=timedelta(days=1))
    channel.platform.fail(create_rejection("permission"))
    await messages.send("qa:bob", "hi", key="retried")
    clock.jump(100)
    midnight = clock.now() - 50
    await messages.state.retry("retried")
    await messages.state.cancel("scheduled")
    await messages.until_idle()
    assert await list_keys(messages, outcome="failed", outcome_until=midnight, status="sent") == ["retried"]
    assert await list_keys(messages, outcome="failed", outcome_since=midnight) == []
    assert await list_keys(messages, outcome="sent", outcome_until=midnight) == []
    assert await list_keys(messages, outcome_since=midnight) == ["scheduled", "retried"]
    assert (await messages.state.verify()).ok


async def test_staged_message_is_found_when_a_worker_moves_it_after_the_catch_up(messages, database_url, monkeypatch):
    store = open_store(database_url)
    stage_messages(messages, database_url, [("qa:ann", "staged", {"key": "k"})])
    monkeypatch.setattr(messages._engine.sync_store, "catch_up", lambda: (store.catch_up(), store.drain_outbox())[0])
    assert await list_keys(messages, text="staged") == ["k"]


async def test_moved_ledger_finds_its_logged_and_staged_messages(messages, database_url):
    await messages.enqueue("qa:ann", "word", key="logged")
    stage_messages(messages, database_url, [("qa:ann", text, {"key": text}) for text in ("word", "other")])
    run_sql(database_url, "UPDATE sendledger_meta SET moved_to = 'other'")
    assert await list_keys(messages, text="word") == ["logged", "word"]
    assert await list_keys(messages, outcome="failed") == []


async def test_export_and_bulk_commands_take_the_filters(messages):
    for text in ("keep this", "cancel this"):
        await messages.enqueue("qa:ann", text, key=text)
    assert (await messages.state.cancel_all(text="cancel")).messages == 1
    lines = "".join([chunk async for chunk in messages.state.export(text="this", outcome="cancelled")]).splitlines()
    assert [json.loads(line)["key"] for line in lines] == ["cancel this"]


async def test_export_fails_instead_of_ending_early_when_a_rebuild_empties_the_index(
    messages, database_url, monkeypatch
):
    monkeypatch.setattr(bulk_commands, "PAGE_SIZE", 1)
    for _ in range(2):
        await messages.enqueue("qa:ann", "hi")
    with pytest.raises(StoreUnavailable, match="a rebuild emptied the search tables"):
        async for chunk in messages.state.export(text="hi"):
            if chunk:
                open_store(database_url)._run_rebuild()


@pytest.mark.parametrize("version", [(3, 43), (99, 0)], ids=["contentless", "with content"])
@pytest.mark.parametrize("command", ["erase", "prune"])
async def test_removed_words_are_in_no_file(database_url, find_residue, monkeypatch, command, version):  # noqa: F811
    monkeypatch.setattr(sqlite_full_text, "CONTENTLESS_DELETE_VERSION", version)
    # FTS5 omits the prefix that a token shares with the preceding one, so the search is for its end.
    monkeypatch.setattr("tests.messages.admin.test_residue.TEXT", TEXT[2:].lower())
    async with MessagesWithRuntime(database_url, {"qa": create_qa()}, runtime=(clock := Clock())) as messages:
        await messages.edit(await messages.send(ADDRESS, TEXT), f"edited {TEXT}")
        await messages.until_idle()
        clock.jump(100 * 86400)
        await messages.send("qa:bob", "unrelated", key="other")
        assert len(await messages.state.list(text=TEXT)) == 2
        assert TEXT[2:].lower() in find_residue()
        await (messages.state.erase(ADDRESS) if command == "erase" else messages.state.prune(clock.now() - 50 * 86400))
        assert TEXT[2:].lower() not in find_residue()
        assert (await list_keys(messages, text=TEXT), await list_keys(messages, text="unrelated")) == ([], ["other"])
        assert (await messages.state.verify()).ok


async def test_backup_has_no_words_of_messages_that_were_erased_without_a_scrub(messages, tmp_path):
    await messages.enqueue(ADDRESS, "zzprivate")
    await messages.enqueue("qa:bob", "unrelated", key="other")
    assert await messages.state.list(text="zzprivate")
    await messages.state.erase(ADDRESS, scrub=False)
    await messages.state.backup(path := tmp_path / "backup.db")
    assert b"zzprivate" not in path.read_bytes()
    assert await list_keys(Messages(f"sqlite:///{path}"), text="unrelated") == ["other"]


async def test_verify_reports_a_removed_document_and_rebuild_restores_it(messages, database_url):
    await messages.enqueue("qa:ann", "hidden", key="k")
    assert await list_keys(messages, text="hidden") == ["k"]
    run_sql(database_url, "DELETE FROM sendledger_words")
    assert [problem.kind for problem in (await messages.state.verify()).problems] == ["projection"]
    await messages.state.rebuild()
    assert await list_keys(messages, text="hidden") == ["k"]
