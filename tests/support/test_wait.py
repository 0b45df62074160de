import asyncio

import pytest

from tests.support.wait import wait_until


async def test_timeout_reports_source_location_and_last_value():
    items = []
    with pytest.raises(AssertionError, match=r"(?s)test_wait\.py:\d+:.*lambda: items\[1:\].*last value: \[\]"):
        await wait_until(lambda: items[1:], timeout=0)


async def test_timeout_names_a_condition_without_source():
    with pytest.raises(AssertionError, match=r"(?s)<class 'dict'>.*last value: \{\}"):
        await wait_until(dict, timeout=0)


async def test_returns_first_truthy_result_of_async_condition():
    results = iter([0, None, "ready", "later"])
    assert await wait_until(lambda: asyncio.sleep(0, next(results))) == "ready"
