"""The tags of outbound messages, for search."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Column, Index, Text

from ..domain.outbound.state import IntentRecorded, Outbound
from ..store.changeset import Changeset
from ..store.projection import Rows, define_table

ADDED_BY_FINAL = 0
"""Replaces the position in the row of a tag that a live message's final content added."""


class Tags:
    table = define_table(
        "sendledger_tags",
        Column("id", Text, primary_key=True),
        Column("tag", Text, primary_key=True),
        Column("position", BigInteger, nullable=False),
        Index("tag", "tag", "position"),
        sqlite_with_rowid=False,
    )

    def apply(self, rows: Rows, changesets: Sequence[Changeset[Any]]) -> None:
        new_rows = []
        for changeset in changesets:
            before, after = changeset.before, changeset.after
            if isinstance(after, Outbound) and after.intent.tags:
                previous_tags = () if before is None else before.intent.tags
                first_event = changeset.events[0]
                initial_tags = first_event.intent.tags if isinstance(first_event, IntentRecorded) else ()
                added_tags = [tag for tag in after.intent.tags if tag not in previous_tags]
                new_rows += [
                    (after.id, tag, changeset.positions[0] if tag in initial_tags else ADDED_BY_FINAL)
                    for tag in added_tags
                ]
        rows.insert(new_rows)
