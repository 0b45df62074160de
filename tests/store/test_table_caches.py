"""Each rebuild defines new tables, which the statement caches must not retain without limit."""

import gc
import weakref

from sqlalchemy import Column, Text

from sendledger.store.database import Database
from sendledger.store.projection import Rows, define_shadow_table, define_table
from sendledger.store.sql import CACHED_TABLES


def test_the_tables_of_old_rebuilds_are_released(sqlite_url):
    table = define_table("sendledger_example", Column("id", Text))

    def use_shadow_tables(session):
        references = []
        for number in range(CACHED_TABLES + 1):
            session.create_table(shadow := define_shadow_table(table, str(number)))
            Rows(session, shadow).insert([("a",)])
            references.append(weakref.ref(shadow))
        return references

    references = Database(sqlite_url).write(use_shadow_tables)
    gc.collect()
    assert references[0]() is None
    assert references[-1]() is not None
