import pytest

from sendledger import escape
from sendledger.adapters.discord.dialect import DiscordMarkdown
from sendledger.adapters.markdown import split
from sendledger.adapters.mattermost.dialect import MattermostMarkdown
from sendledger.adapters.slack.dialect import MRKDWN
from sendledger.adapters.support.emoji_names import find_emoji, get_skin_tone_suffix, list_short_names


@pytest.mark.parametrize(
    ("emoji", "name"),
    [
        ("👍", "+1"),
        ("👀", "eyes"),
        ("✅", "white_check_mark"),
        ("❤️", "heart"),
        ("🐱", "cat"),
        ("🐈", "cat2"),
        ("🇳🇴", "flag-no"),
    ],
)
def test_converts_in_both_directions(emoji, name):
    assert name in list_short_names(emoji)
    assert find_emoji(name) == emoji


def test_variation_selector_is_optional():
    assert list_short_names("❤")[0] == "heart"


def test_skin_tone_is_a_suffix():
    assert list_short_names("👍🏽") == list_short_names("👍")
    assert (get_skin_tone_suffix("👍🏽"), get_skin_tone_suffix("👍")) == ("::skin-tone-4", "")
    assert find_emoji("+1::skin-tone-4") == "👍🏽"


def test_custom_emoji_has_only_a_name():
    assert list_short_names(":partyparrot:") == ("partyparrot",)
    assert find_emoji("partyparrot") is None


DIALECTS = [MRKDWN, DiscordMarkdown(), MattermostMarkdown()]


def render_text(text, dialect):
    [part] = split(text, dialect, 2000, "code_points")
    return part.text.replace("\\", "")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_short_name_is_literal_only_if_escaped(dialect):
    text = "ok :smile::cat::dog: (:+1:)"
    assert render_text(text, dialect) == text
    assert render_text(escape(text), dialect) == "ok :\u200bsmile::\u200bcat::\u200bdog: (:\u200b+1:)"


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("text", ["12:30:45", "fe80::a:b", "std::chrono::now", "https://a.example/:id:"])
def test_escaped_colons_in_technical_text_are_unchanged(dialect, text):
    assert render_text(escape(text), dialect) == text
