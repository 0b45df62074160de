"""Exports show what the chat shows now, and every revision."""

import csv
import io
import json
from datetime import datetime

import pytest

from sendledger import Messages
from tests.support.engines import create_qa, create_rejection
from tests.support.fixtures import start  # noqa: F401
from tests.support.wait import wait_until

pytestmark = pytest.mark.both_databases


async def export_record(messages, format, **filters):
    text = "".join([chunk async for chunk in messages.state.export(format, **filters)])
    [record] = csv.DictReader(io.StringIO(text)) if format == "csv" else map(json.loads, text.splitlines())
    return record


async def test_edits_are_exported_with_their_message(start):  # noqa: F811
    messages = await start(channel := create_qa())
    result = await messages.send("qa:ops", "FIRING", key="alert", tags=["alerts"])
    edit = await messages.edit(result, "=RESOLVED\nagain")
    channel.platform.fail(create_rejection("permission"), method="edit")
    await messages.edit(result, "Rejected")
    for filters in ({"key": "alert"}, {"tag": "alerts"}):
        record = await export_record(messages, "jsonl", **filters)
        assert (record["text"], record["current_text"], record["channel"]) == ("FIRING", "=RESOLVED\nagain", "qa")
        assert datetime.fromisoformat(record["posted_at"]).timestamp() == pytest.approx(
            result.receipt.sent_at, abs=0.002
        )
        applied, rejected = record["revisions"]
        assert (applied["id"], applied["applied"], applied["text"]) == (edit.id, True, "=RESOLVED\nagain")
        assert (rejected["status"], rejected["applied"], rejected["text"]) == ("failed", False, "Rejected")
        row = await export_record(messages, "csv", **filters)
        assert (row["current_text"], row["posted_at"]) == ("'=RESOLVED\nagain", record["posted_at"])
        lines = [f'{applied["at"]} edit: "=RESOLVED\\nagain"', f'{rejected["at"]} edit (failed): "Rejected"']
        assert row["revisions"].splitlines() == lines
    assert (await export_record(messages, "jsonl", status="failed"))["action"] == "edit"


async def test_deleted_message_has_no_current_text(start):  # noqa: F811
    messages = await start(create_qa())
    await messages.delete(await messages.send("qa:ops", "Wrong", key="alert"))
    record, row = [await export_record(messages, format, key="alert") for format in ("jsonl", "csv")]
    assert (record["text"], record["current_text"]) == ("Wrong", None)
    assert record["deleted_at"] == record["revisions"][0]["at"] == row["deleted_at"]
    assert row["revisions"] == f"{row['deleted_at']} delete"


async def test_users_edit_is_exported_with_their_message(database_url):
    messages = Messages(database_url, {"qa": (channel := create_qa())})

    @messages.on_message
    async def ignore(inbound):
        pass

    async with messages:
        channel.platform.edit(channel.platform.say("ann", "100 EUR"), "900 EUR")
        await wait_until(lambda: messages.state.list(relation="edit"))
    record = await export_record(messages, "jsonl", relation="message")
    assert (record["text"], record["current_text"], len(record["revisions"])) == ("100 EUR", "900 EUR", 1)


async def test_unsent_message_has_no_posting_time_and_columns_keep_their_order(database_url):
    await (messages := Messages(database_url, {"qa": create_qa()})).enqueue("qa:ops", "Hello")
    row = await export_record(messages, "csv")
    assert (row["posted_at"], row["current_text"], row["revisions"]) == ("", "Hello", "")
    assert " ".join(list(row)[:15]) == (
        "id direction to status detail key relation cause sender at updated_at text attachments tags platform_ids"
    )
