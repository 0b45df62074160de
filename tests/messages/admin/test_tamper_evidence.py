"""`verify` reports every change to a ledger's tables, and a checkpoint exposes a forger who recomputes the hashes."""

import random
import time
from hashlib import sha256
from types import SimpleNamespace

import pytest
from sqlalchemy import LargeBinary, Text, delete, select, update

from sendledger import File, Messages
from sendledger.domain.errors import InvalidInput, StoreUnavailable
from sendledger.messages.admin.erasure import Eraser
from sendledger.projections import READ_MODELS
from sendledger.projections.tags import Tags
from sendledger.projections.text_index import tokenize_message
from sendledger.store import deferred, hash_chain, schema
from sendledger.store.backends.sqlite import backend as sqlite_backend
from sendledger.store.database import Database
from sendledger.store.maintenance import chain_check
from sendledger.store.projection import Rows
from tests.store.helpers import open_store, run_sql
from tests.support.engines import create_qa
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases

CHANGE_COUNT = 150


@pytest.fixture
async def state(database_url):
    """A ledger with sends, an edit, an attachment, a handled event, a channel's stream and an erased conversation."""
    messages = Messages(database_url, {"qa": (channel := create_qa())})

    @messages.on_message
    async def handle_message(inbound):
        await inbound.reply("Noted")

    async with messages:
        await messages.send("qa:ann", "Your refund is 100 EUR", key="refund", tags=["t"], attachments=[File(b"data")])
        await messages.send("qa:bob", "A secret")
        await messages.edit(await messages.send("qa:ann", "Soon"), "Today")
        await messages.state.erase("qa:bob", scrub=False)
        channel.platform.say("ann", "Thanks")
        await wait_until(lambda: "Noted" in channel.platform.texts())
        await messages.until_idle()
    assert (await messages.state.verify()).ok
    return messages.state


@pytest.fixture
def database(database_url):
    yield (database := Database(database_url))
    database.close()


def change_value(generator, column, value):
    if value is None:
        return b"x" * 32 if isinstance(column.type, LargeBinary) else "x" if isinstance(column.type, Text) else 1
    if not isinstance(value, str | bytes):
        return value + 1000
    index = generator.randrange(len(value) or 1)
    if isinstance(value, bytes):
        return value[:index] + bytes([value[index] ^ 1]) + value[index + 1 :]
    return value[:index] + ("1" if value[index : index + 1] == "0" else "0") + value[index + 1 :]


def plan_change(generator, table, rows):
    """Return the rows of `table` after one update, deletion, insertion or exchange of positions."""
    rows, index = [dict(row) for row in rows], generator.randrange(len(rows))
    operations = ["update"] * 3 + ["delete", "insert"] + ["exchange"] * (table is schema.events)
    operation, key = generator.choice(operations), table.primary_key.columns[0]
    if operation == "update":
        column = generator.choice(list(table.c))
        rows[index][column.name] = change_value(generator, column, rows[index][column.name])
    elif operation == "delete":
        del rows[index]
    elif operation == "insert":
        rows.append(rows[index] | {key.name: change_value(generator, key, rows[index][key.name])})
        if table is schema.events:
            rows[-1]["version"] += 1000
    else:
        other = generator.choice([row for row in rows if row is not rows[index]])
        other["position"], rows[index]["position"] = rows[index]["position"], other["position"]
    return rows


def read_rows(database, table):
    rows = database.read(lambda session: session.run_once(select(table).order_by(*table.primary_key)))
    return [dict(zip(table.c.keys(), row, strict=True)) for row in rows]


def replace_rows(database, table, rows):
    def write(session):
        session.run_once(delete(table))
        Rows(session, table).insert([tuple(row.values()) for row in rows])

    database.write(write)


async def test_every_random_change_is_reported(state, database):
    generator = random.Random(19)
    tables = [schema.events] * 6 + [schema.blobs, schema.redactions]
    rows_by_table = {table: read_rows(database, table) for table in tables}
    for _ in range(CHANGE_COUNT):
        rows = rows_by_table[table := generator.choice(tables)]
        replace_rows(database, table, changed_rows := plan_change(generator, table, rows))
        kinds = {problem.kind for problem in (await state.verify()).problems}
        assert kinds - {"projection"}, [row for row in changed_rows if row not in rows]
        replace_rows(database, table, rows)
    assert (await state.verify()).ok


async def test_every_removed_or_changed_projection_row_is_reported(state, database):
    generator = random.Random(19)
    for table in (projection.table for projection in READ_MODELS.projections):
        if "id" not in table.c or not (rows := read_rows(database, table)):
            continue
        column = generator.choice(list(table.c))
        changed_row = rows[0] | {column.name: change_value(generator, column, rows[0][column.name])}
        for changed_rows in (rows[1:], [changed_row, *rows[1:]]):
            replace_rows(database, table, changed_rows)
            assert not (await state.verify()).ok, (table.name, column.name)
        replace_rows(database, table, rows)


async def list_problem_kinds(state):
    return {problem.kind for problem in (await state.verify()).problems}


async def test_changes_to_derived_tables_are_reported_and_repaired(state, database_url):
    statements = [
        "UPDATE sendledger_deferred_cursor SET position = position + 1",
        "DELETE FROM sendledger_deferred_cursor",
        "INSERT INTO sendledger_deferred_cursor SELECT * FROM sendledger_deferred_cursor",
        "UPDATE sendledger_latest_edits SET position = position + 1",
        "UPDATE sendledger_counts SET singleton_id = 2",
        "UPDATE sendledger_outcome_index SET at = at + 1",
        "DELETE FROM sendledger_outcome_index",
        "INSERT INTO sendledger_outcome_index VALUES (1000, 'sent', 1.0)",
        "INSERT INTO sendledger_report_facts SELECT 1000, facts FROM sendledger_report_facts LIMIT 1",
        "INSERT INTO sendledger_texts VALUES (1000, 0)",
    ]
    if database_url.startswith("postgres"):
        statements.append("UPDATE sendledger_words SET words = ts_delete(words, '#13.0')")
    for statement in statements:
        await state.list(text="refund")
        run_sql(database_url, statement)
        assert await list_problem_kinds(state) == {"projection"}, statement
        await state.rebuild()
        assert (await state.verify()).ok, statement


@pytest.mark.parametrize(("id_offset", "step"), [(1, 1), (0, -1)])
async def test_moved_or_reordered_words_in_the_text_index_are_reported(state, database, id_offset, step):
    def replace_document(session):
        session.backend.full_text.delete_documents(session, [id])
        session.backend.full_text.insert_documents(session, {id + id_offset: tokens[::step]})

    [summary] = await state.list(text="refund")
    id, tokens = 2 * summary.position, tokenize_message(await state.get(summary.id))
    database.write(replace_document)
    assert await list_problem_kinds(state) == {"projection"}


@pytest.mark.parametrize("table_name", ["sendledger_tags", "sendledger_blobs"])
async def test_inserted_row_with_an_empty_id_is_reported(state, database, table_name):
    table, column = (schema.blobs, "digest") if table_name == schema.blobs.name else (Tags.table, "id")
    rows = read_rows(database, table)
    replace_rows(database, table, [*rows, rows[0] | {column: ""}])
    assert not (await state.verify()).ok


@pytest.mark.sqlite_only
async def test_value_of_another_type_is_reported_in_every_column(state, database, database_url):
    await state.list(text="refund")
    projections = (*READ_MODELS.projections, *READ_MODELS.deferred)
    for table in (schema.events, deferred.cursor_table, *(projection.table for projection in projections)):
        rows = read_rows(database, table)
        for column in table.c if rows else ():
            if column.primary_key and not isinstance(column.type, Text):
                continue
            is_first = " AND ".join(f"{key.name} = {rows[0][key.name]!r}" for key in table.primary_key) or "true"
            run_sql(database_url, f"UPDATE {table.name} SET \"{column.name}\" = x'ff00' WHERE {is_first}")
            kinds = await list_problem_kinds(state)
            assert ("modified" if table is schema.events else "projection") in kinds, column
            replace_rows(database, table, rows)
    run_sql(database_url, "UPDATE sendledger_meta SET format_version = 'two'")
    with pytest.raises(StoreUnavailable, match="is damaged"):
        await Messages(database_url).state.verify()


async def test_erasure_and_its_scrub_succeed_during_the_chain_check(state, database_url, monkeypatch):
    def erase_and_extend(*arguments):
        if not erased_counts:
            erased_counts.append(Eraser(store, "erased", "operator", False, True).erase_conversation("qa:ann"))
        return extend_chain(*arguments)

    checkpoint, store = await state.checkpoint(), open_store(database_url)
    erased_counts, extend_chain = [], hash_chain.extend_chain
    monkeypatch.setattr(sqlite_backend, "CHECKPOINT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(chain_check, "PAGE_SEGMENTS", 2)
    monkeypatch.setattr(
        chain_check, "hash_chain", SimpleNamespace(**vars(hash_chain) | {"extend_chain": erase_and_extend})
    )
    assert (await state.verify(checkpoints=checkpoint))[2:] == ([], 5) == ([], *erased_counts)
    store.database.close()


async def test_read_only_ledger_has_its_problems_reported(state, database_url, monkeypatch):
    def reject_write(*_):
        raise StoreUnavailable("attempt to write a readonly database")

    run_sql(database_url, "DELETE FROM sendledger_tags")
    monkeypatch.setattr(Database, "write", reject_write)
    assert await list_problem_kinds(state) == {"projection"}


async def test_removal_of_each_event_is_reported_also_after_later_appends(state, database, database_url):
    rows = read_rows(database, schema.events)
    for index in range(len(rows)):
        replace_rows(database, schema.events, rows[:index] + rows[index + 1 :])
        assert not (await state.verify()).ok, rows[index]
    await Messages(database_url, {"qa": create_qa()}).enqueue("qa:cy", "Later")
    await state.rebuild()
    assert not (await state.verify()).ok


async def test_changed_text_names_its_message(state, database_url):
    run_sql(database_url, "UPDATE sendledger_events SET state = replace(state, '100 EUR', '900 EUR')")
    assert {problem[:2] for problem in (await state.verify()).problems} == {
        ("modified", (await state.get("refund")).id)
    }


def recompute_chain(database):
    def write(session):
        session.run_once(update(schema.events).values(seal=None))
        session.run_once(delete(schema.redactions))
        hash_chain.seal_existing_events(session)

    database.write(write)


async def test_checkpoint_exposes_forgery_with_recomputed_hashes(state, database, database_url):
    checkpoint = await state.checkpoint()
    run_sql(database_url, "UPDATE sendledger_events SET state = replace(state, '100 EUR', '900 EUR')")
    recompute_chain(database)
    assert (await state.verify()).ok
    [problem] = (await state.verify(checkpoints=checkpoint)).problems
    assert problem.kind == "checkpoint" and "rewritten" in problem.detail


async def test_event_cannot_be_hidden_as_a_redaction(state, database):
    checkpoint, rows = await state.checkpoint(), read_rows(database, schema.events)
    stream = (await state.get("refund")).id
    database.write(lambda session: hash_chain.redact_streams(session, [stream]))
    replace_rows(database, schema.events, [row for row in rows if row["stream"] != stream])
    assert ("modified", stream) in [problem[:2] for problem in (await state.verify(checkpoints=checkpoint)).problems]


async def test_checkpoint_exposes_rollback(state, database_url, tmp_path):
    earlier = await state.checkpoint()
    await state.backup(tmp_path / "backup.db")
    await Messages(database_url, {"qa": create_qa()}).enqueue("qa:cy", "Later")
    checkpoints = [earlier, await state.checkpoint()]
    restored = Messages(f"sqlite:///{tmp_path}/backup.db", {"qa": create_qa()})
    [problem] = (await restored.state.verify(checkpoints=checkpoints)).problems
    assert "rolled back" in problem.detail
    await restored.enqueue("qa:cy", "Later")
    assert [problem.kind for problem in (await restored.state.verify(checkpoints=checkpoints)).problems] == [
        "checkpoint"
    ]


async def test_checkpoints_verify_after_erase_prune_and_copy(state, database_url, tmp_path):
    await Messages(database_url, {"qa": create_qa()}).enqueue("qa:cy", "Queued")
    checkpoints = [await state.checkpoint()]
    removed_count = await state.erase("qa:cy") + await state.prune(time.time() + 60)
    assert (await state.verify(checkpoints=checkpoints))[2:] == ([], removed_count) == ([], 6)
    checkpoints.append(await state.checkpoint())
    copy = Messages(f"sqlite:///{tmp_path}/copy.db", {"qa": create_qa()})
    await copy.state.copy_from(database_url)
    await copy.enqueue("qa:cy", "After the copy")
    assert (await copy.state.verify(checkpoints=checkpoints))[2:] == ([], 0)


async def test_erasure_deletes_the_salts_that_a_guess_would_need(state, database):
    seals = [row["seal"] for row in read_rows(database, schema.events) if row["seal"]]
    salts = {seal[: hash_chain.SALT_BYTES] for seal in seals}
    assert len(salts) == len(seals)
    await state.erase("qa:ann")
    remaining = [row["seal"] for row in read_rows(database, schema.events) if not row["stream"].startswith("channel:")]
    remaining += [row["digest"] for row in read_rows(database, schema.redactions)]
    # The tombstone of the earlier erasure is the only message that is left.
    assert sum(salt in value for salt in salts for value in filter(None, remaining)) == 1


@pytest.mark.parametrize("text", ["", "12", "12:abc", f"-1:{sha256().hexdigest()}"])
async def test_malformed_checkpoint_is_rejected(state, text):
    with pytest.raises(InvalidInput, match="is not a checkpoint"):
        await state.verify(checkpoints=[text])
