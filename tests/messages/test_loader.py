import sys

import pytest

from sendledger import InvalidInput
from sendledger.messages.loader import load_application


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("absent:messages", "cannot import absent: there is no absent.py in the directory {directory}"),
        ("absent.bot:messages", "cannot import absent.bot: there is no absent/bot.py in the directory {directory}"),
        ("loader_broken:messages", "cannot import loader_broken: No module named 'loader'"),
        ("loader_bot:messages", "loader_bot has no Messages object named 'messages': use loader_bot:app"),
    ],
)
def test_error_says_what_is_missing(tmp_path, monkeypatch, target, expected):
    (tmp_path / "loader_bot.py").write_text("from sendledger import Messages\napp = Messages()\n")
    (tmp_path / "loader_broken.py").write_text("import loader\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InvalidInput) as raised:
        load_application(target)
    sys.modules.pop("loader_bot", None)
    assert str(raised.value) == expected.format(directory=tmp_path)
