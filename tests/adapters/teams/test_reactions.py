import pytest

from sendledger.adapters.teams.reactions import format_reaction_id, parse_reaction_id


@pytest.mark.parametrize(
    ("emoji", "reaction_id"),
    [
        ("👍", "like"),
        ("👍🏿", "yes-tone5"),
        ("❤️", "heart"),
        ("👀", "1f440_eyes"),
        ("✅", "2705_whiteheavycheckmark"),
        ("🤛🏽", "1f91b_leftfacingfist-tone3"),
        ("coolkoala", "coolkoala"),
    ],
)
def test_emoji_and_reaction_id_convert_both_ways(emoji, reaction_id):
    assert (format_reaction_id(emoji), parse_reaction_id(reaction_id)) == (reaction_id, emoji)


@pytest.mark.parametrize("emoji", ["👩‍💻", "two words", ""])
def test_unknown_emoji_has_no_reaction_id(emoji):
    assert format_reaction_id(emoji) is None
