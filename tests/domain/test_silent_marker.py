import pytest

from sendledger.domain.silent_marker import is_silent_marker, may_become_silent_marker


@pytest.mark.parametrize(
    "text", ["NO_REPLY", " NO_REPLY.\n", "**NO_REPLY**", "`NO_REPLY`", '"NO_REPLY".', "_NO_REPLY_"]
)
def test_decorated_marker_is_silent_and_is_never_previewed(text):
    assert is_silent_marker(text, "NO_REPLY")
    assert all(may_become_silent_marker(text[:length], "NO_REPLY") for length in range(len(text) + 1))


@pytest.mark.parametrize("text", ["NO_REPLY is the marker", "Send NO_REPLY.", "NO_REPLYING", "NO."])
def test_other_text_is_posted_and_previewed(text):
    assert not is_silent_marker(text, "NO_REPLY")
    assert not may_become_silent_marker(text, "NO_REPLY")


def test_empty_marker_matches_nothing():
    assert not is_silent_marker("...", "")
    assert not may_become_silent_marker("...", "")
