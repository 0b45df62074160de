"""A file that is saved again in another Unicode normalisation form has the same messages."""

from hashlib import blake2b
from itertools import permutations
from unicodedata import normalize

import pytest

NFC, NFD, MIXED = "Zo\xeb Ren\xe9", "Zoe\u0308 Rene\u0301", "Zo\xeb Rene\u0301"


def record_as_previous_release(cli, text):
    """That release derived the key from the text as written."""
    digest = blake2b(f"qa:ann\0{text}".encode(), digest_size=10).hexdigest()
    assert cli("send", "qa:ann", text, "--key", f"row-{digest}-1", "--no-wait").status == 0


def format_rows(*texts):
    return "to,text\n" + "".join(f"qa:ann,{text}\n" for text in texts)


def list_skipped(cli, content, *arguments):
    result = cli.send_file(content, "--json", "--no-wait", *arguments)
    assert result.status == 0, result
    return [row["skipped"] for row in result.objects]


@pytest.mark.parametrize(("first", "second"), list(permutations([NFC, NFD, MIXED], 2)))
def test_rows_are_sent_once_and_as_written(cli, first, second):
    content = "to,text,key\nqa:ann,{0},\nqa:ann,{0},\nqa:ann,{0},k\n"
    assert cli.send_file(content.format(first)).out == "3 sent\n"
    assert cli.send_file(content.format(second))[:2] == (0, "nothing new; from earlier runs: 3 sent\n")
    assert cli.list_texts() == [first] * 3


@pytest.mark.parametrize(("first", "second"), [(NFD, NFD), (NFD, NFC), (NFC, NFD), (MIXED, MIXED)])
def test_row_of_the_previous_release_is_skipped(cli, first, second):
    record_as_previous_release(cli, first)
    assert list_skipped(cli, format_rows(second, second)) == [True, False]


@pytest.mark.parametrize("texts", [(NFC, NFD), (NFD, NFC)])
def test_equivalent_rows_of_one_file_stay_separate_messages(cli, texts):
    assert list_skipped(cli, format_rows(texts[0]), "--key", "new") == [False]
    assert list_skipped(cli, format_rows(*texts), "--key", "new") == [True, False]
    assert list_skipped(cli, format_rows(*texts), "--key", "new") == [True, True]
    for text in texts:
        record_as_previous_release(cli, text)
    assert list_skipped(cli, format_rows(*texts)) == [True, True]


@pytest.mark.parametrize(("first", "second"), list(permutations(["NFC", "NFD"])))
def test_address_and_key_match_in_either_form(cli, first, second):
    content = "to,text,key\nqa:zoë,Hi,\nqa:ann,Hi,clé\nqa:ann,Hi,clé\n"
    assert list_skipped(cli, normalize(first, content), "--key", "März") == [False, False]
    assert list_skipped(cli, normalize(second, content), "--key", "März") == [True, True]


@pytest.mark.parametrize(("first", "second"), list(permutations(["NFC", "NFD"])))
def test_broadcast_resumes_from_either_form(cli, first, second):
    for form in (first, second):
        (cli.directory / "rows").write_text(normalize(form, "to,prénom\nqa:ann,René\nqa:zoë,Zoë\n"))
        assert cli("broadcast", "k", "Grüße, {prénom}", "--file", "rows")[:2] == (0, "k: 2 sent\n")


def test_pruned_row_is_skipped(cli):
    cli.send_file(format_rows(NFD))
    assert cli("prune", "--before", "0s", "--yes").status == 0
    assert cli.list_field("status") == ["pruned"]
    assert list_skipped(cli, format_rows(NFC)) == [True]


def test_other_text_under_a_recorded_key_is_rejected(cli):
    cli.send_file(f"to,text,key\nqa:ann,{NFC},clé\n", "--no-wait")
    cli.send_file(normalize("NFD", "to,text,key\nqa:ann,Zoe Rene,clé\n")).assert_invalid_rows("already used")
