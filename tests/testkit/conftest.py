import sys

import pytest

from tests.system.docs.test_readme import BOT_SOURCE


@pytest.fixture
def write_bot(tmp_path, monkeypatch):
    """Return a function that writes `bot.py`, by default the README's, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delenv("TELEGRAM_TOKEN", raising=False)
    sys.modules.pop("bot", None)
    yield lambda source=BOT_SOURCE: (tmp_path / "bot.py").write_text(source)
    sys.modules.pop("bot", None)
