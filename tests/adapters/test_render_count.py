"""How many times validating and rendering one message parses its Markdown."""

from unittest.mock import Mock

import pytest

from sendledger.adapters import Body
from sendledger.adapters.markdown import render
from sendledger.adapters.slack import Slack
from sendledger.adapters.telegram import Telegram
from sendledger.domain.content import Button
from tests.support.telegram_server import TOKEN

LONG_REPORT = "# Report\n\n" + "A **long** paragraph.\n\n" * 300


@pytest.fixture(params=[lambda: Telegram(TOKEN), lambda: Slack("xoxb-1")], ids=["telegram", "slack"])
def adapter(request):
    return request.param()


@pytest.fixture
def parse_spy(monkeypatch):
    monkeypatch.setattr(render, "parse", spy := Mock(wraps=render.parse))
    return spy


@pytest.mark.parametrize(
    ("body", "expected_count"),
    [
        (Body("Заказ 12 уже в пути 🎉"), 0),
        (Body("**Order 12** is in `done`, see [it](https://example.com)"), 1),
        (Body("**Approve** the refund?", buttons=((Button("Yes", "yes"),),)), 1),
        (Body(LONG_REPORT), 1),
    ],
    ids=["literal", "markdown", "buttons", "long with a heading"],
)
def test_send_parses_its_text_at_most_once(adapter, parse_spy, body, expected_count):
    adapter.validate(body)
    assert adapter.render("id", body)
    assert parse_spy.call_count == expected_count


def test_final_edits_parse_a_long_text_once_and_add_no_native_payload(adapter, parse_spy):
    units = adapter.preview_renderer.plan_final_edits("id", Body(LONG_REPORT), ())
    assert {unit.native for unit in units} == {None}
    assert parse_spy.call_count == 1
