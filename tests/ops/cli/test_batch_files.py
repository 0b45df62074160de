import json
import os
import pwd

import pytest

from sendledger import Messages
from sendledger.messages.options import SendOptions
from sendledger.ops.batch.columns import SEND_OPTIONS

ACTOR_TAG = f"by:os:{pwd.getpwuid(os.getuid()).pw_name}"


def run_broadcast(cli, text, content, *arguments):
    (cli.directory / "rows").write_text(content)
    return cli("broadcast", "k", text, "--file", "rows", *arguments)


@pytest.fixture(params=["send", "broadcast"])
def run_file(request, cli):
    def run_command(content, *arguments):
        (cli.directory / "rows").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli(*(["send"] if request.param == "send" else ["broadcast", "k"]), "--file", "rows", *arguments)

    run_command.command = request.param
    return run_command


def get_intents(cli):
    return [message["events"][0]["data"]["intent"] for message in cli("export").objects]


@pytest.mark.parametrize(
    "content",
    [
        "To;Text;Send At;SILENT;plain;expire-after;Tags\nqa:ann;*a*;2100-01-01 01:00+01:00;TRUE;yes;9.0E+01;x, y\n"
        "qa:bob;*b*;;;;;\n",
        '{"to":"qa:ann","text":"*a*","sendAt":"2100-01-01T00:00Z","silent":true,"plain":1,"expire_after":90,'
        '"tags":["x","y"]}\n{"to":"qa:bob","text":"*b*","silent":null,"attachments":[]}\n',
    ],
)
def test_option_columns_apply_to_their_row(cli, run_file, content):
    assert run_file(content, "--tag", "t").status == 0
    scheduled, immediate = get_intents(cli)
    assert (scheduled["send_at"], scheduled["expire_after"]) == (4102444800, 90)
    assert (scheduled["body"]["silent"], scheduled["body"]["plain"]) == (True, True)
    assert (scheduled["tags"], immediate["tags"]) == (["t", "x", "y", ACTOR_TAG], ["t", ACTOR_TAG])
    assert cli.list_texts() == ["b"]


def test_reply_to_applies_to_send_and_is_rejected_in_a_broadcast(cli):
    cli.send_file("to,text,Reply To\nqa:ann,a,17\n", "--no-wait")
    assert get_intents(cli)[0]["relation"]["reply_to"] == "17"
    run_broadcast(cli, "a", "to,Reply To,key\nqa:ann,17,\nqa:bob,,k\n").assert_invalid_rows("'reply_to'", "'key'")


@pytest.mark.parametrize("option", [*sorted(SendOptions.__annotations__.keys() - SEND_OPTIONS), "attach", "tag"])
def test_every_other_option_column_is_rejected(run_file, option):
    column = option.upper().replace("_", "-")
    run_file(f"to,text,{column}\nqa:ann,a,true\n").assert_invalid_rows("line 2", repr(option))
    run_file(json.dumps({"to": "qa:ann", "text": "a", column: True})).assert_invalid_rows("line 1", repr(option))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("send_at", "2100-01-01 09:00"),
        ("send_at", "01/02/2100"),
        ("silent", "maybe"),
        ("expire_after", "2h"),
        ("expire_after", "3.600"),
        ("tags", "by:billing"),
    ],
)
def test_an_invalid_option_value_is_named(run_file, column, value):
    run_file(f"to,text,{column}\nqa:ann,a,{value}\n").assert_invalid_rows("line 2", value)


def test_rows_that_differ_only_in_options_are_rejected(run_file):
    run_file("to,text,silent\nqa:ann,a,yes\nqa:ann,a,no\n").assert_invalid_rows("line 3:", "line 2")


@pytest.mark.parametrize("value", ["*a*_[b](https://example.com)", "# {to} <i>&amp;", "12.50", "AB-12\\"])
@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        ("**Hi** {First Name} {{x}}", (), "Hi VALUE {x}"),
        ("**Hi** {first_name} {{x}}", ("--plain",), "**Hi** VALUE {x}"),
        ("Code `{first-name}`", (), "Code VALUE"),
        ("```\n{first_name}\n```", (), "VALUE"),
        ("C:\\{first_name}", (), "C:\\VALUE"),
    ],
)
def test_a_placeholder_value_is_literal(cli, value, template, arguments, expected):
    assert run_broadcast(cli, template, f"to,First name\nqa:ann,{value}\n", *arguments).status == 0
    assert cli.list_texts() == [expected.replace("VALUE", value)]


def test_a_row_text_is_a_template_and_json_numbers_keep_their_digits(cli):
    run_broadcast(cli, "Due {sum}", '{"to":"qa:ann","sum":12.50}\n{"to":"qa:bob","sum":3E-2,"text":"Paid {sum}"}')
    assert sorted(cli.list_texts()) == ["Due 12.50", "Paid 0.03"]


@pytest.mark.parametrize(
    ("template", "content", "expected_error"),
    [
        ("{nmae}", "to,name\nqa:ann,A", "{nmae} matches no column"),
        ("{name.upper}", "to,name\nqa:ann,A", "matches no column"),
        ("{name:>9}", "to,name\nqa:ann,A", "matches no column"),
        ("{name", "to,name\nqa:ann,A", "unmatched '{'"),
        ("{name}", "to,name\nqa:ann", "{name} is empty"),
        ("{name}", '{"to":"qa:ann","name":["A"]}', "must be a string"),
        ("{name}", "to,name,Name\nqa:ann,A,B", "twice"),
        ("Hi", "to,text,name,Name\nqa:ann,{name},A,B", "twice"),
        ("{name}", "to,name,note\nqa:ann,Smith, Ann", "may continue"),
        ("`{name}`", "to,name\nqa:ann,a`b", "invalid in code"),
        ("[a](https://example.com/{name})", "to,name\nqa:ann,a b", "invalid in a link"),
        ("<https://example.com/{name}>", "to,name\nqa:ann,a>b", "invalid in a link"),
    ],
)
def test_an_invalid_placeholder_is_rejected(cli, template, content, expected_error):
    run_broadcast(cli, template, content).assert_invalid_rows(expected_error, "'to', ")


def test_send_rejects_a_placeholder_and_keeps_other_braces(cli):
    cli.send_file("to,text,name\nqa:ann,Hi {name},Ann\n").assert_invalid_rows("`broadcast`")
    cli.send_file("to,text,name\nqa:ann,{a} {{b}},Ann\n")
    assert cli.list_texts() == ["{a} {{b}}"]


def test_a_dry_run_shows_the_messages_and_creates_no_file(cli, run_file):
    result = run_file("to,text,silent\nqa:ann,a,1\nqa:bob,b,\n", "--dry-run")
    assert result.out == "line 2: qa:ann silent=true: a\nline 3: qa:bob: b\n2 messages would be sent\n"
    assert cli("send", "qa:ann", "a", "--key", "k", "--dry-run").out == "qa:ann: a\n1 message would be sent\n"
    assert sorted(path.name for path in cli.directory.iterdir()) == ["rows", "sendledger.toml"]


def test_a_dry_run_reads_an_existing_ledger(cli, run_file):
    run_file("to,text\nqa:ann,a\n")
    messages = run_file("to,text\nqa:ann,a\nqa:bob,b\n", "--dry-run", "--json").objects
    assert [(message["text"], message["skipped"]) for message in messages] == [("a", True), ("b", False)]
    assert cli.list_field("to") == ["qa:ann"]


def test_duplicate_and_recorded_rows_are_reported_by_line(cli, run_file):
    # A broadcast has one key for all rows. In `send`, identical rows without a key are separate messages.
    key = "k" if run_file.command == "send" else ""
    content = f'to,text,key\nqa:ann,"a\nb",{key}\nqa:ann,"a\nb",{key}\nqa:bob,c,\n'
    assert "skipped 1 row identical to an earlier row: line 4\n" in run_file(content).err
    assert sorted(cli.list_texts()) == ["a\nb", "c"]
    rows = run_file(f"{content}qa:cy,d,\n", "--dry-run", "--json").objects
    assert [(row["line"], row["skipped"]) for row in rows] == [(2, True), (6, True), (7, False)]


def test_a_dry_run_of_a_cancelled_broadcast_is_rejected(cli):
    run_broadcast(cli, "a", "to\nqa:ann\n", "--no-wait")
    cli("broadcast", "k", "--cancel")
    run_broadcast(cli, "a", "to\nqa:bob\n", "--dry-run").assert_rejected("was cancelled")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_encoding_is_given_and_never_detected(cli, run_file, encoding):
    content = "to,text\nqa:ann,café €\n".encode(encoding)
    run_file(content).assert_rejected("UTF-8", "--encoding")
    run_file(content, "--encoding", "nope").assert_rejected("'nope'")
    run_file(content, "--encoding", encoding)
    assert cli.list_texts() == ["café €"]


def test_every_invalid_row_is_reported(cli, run_file):
    content = 'to,text,Note\nqa:ann,\nqa:bob,"a"b\nqa:cy,ok\nnope:1,a\nqa:di,a,b,c\nqa:ed,\n'
    run_file(content).assert_invalid_rows(
        "lines 2, 7: 'text' is", "line 3: a quoted", "line 5: unknown", "line 6: more", "5 invalid", "'text', 'Note'"
    )
    assert [error["line"] for error in run_file(content, "--json").objects] == [2, 3, 5, 6, 7]


def test_every_reused_key_is_reported(cli):
    run_broadcast(cli, "a", "to\nqa:ann\nqa:bob\n")
    run_broadcast(cli, "b", "to\nqa:ann\nqa:bob\n").assert_invalid_rows("line 2: the key", "line 3: the key")


def test_the_error_report_is_bounded(run_file):
    result = run_file("to,text\n" + "".join(f"channel{index}:1,a\n" for index in range(500)))
    result.assert_invalid_rows("lines 22-501: other errors", "500 invalid rows")
    assert result.err.count("\n") == 22


def test_a_missing_header_names_the_columns_found(run_file):
    run_file("Phone;Message\nqa:ann;a\n").assert_invalid_rows("columns found: 'Phone', 'Message'")


@pytest.mark.parametrize("durability", ["required", "best_effort"])
def test_the_actor_comes_from_the_uid(cli, monkeypatch, durability):
    cli.configure(f'durability = "{durability}"\n[channels.qa]\ntype = "qa"\n')
    for variable in ("SUDO_USER", "USER", "LOGNAME"):
        monkeypatch.setenv(variable, "billing")
    cli("send", "qa:ann", "a", "--tag", "by:billing").assert_rejected("by:billing")
    cli("send", "qa:ann", "a")
    cli("send", "qa:ann", "b", "--key", "k", "--no-wait")
    assert cli("cancel", "k").status == 0
    assert len(cli.list_field("id", "--tag", ACTOR_TAG)) == 2
    assert "billing" not in cli("export").out


@pytest.mark.parametrize("value", ["@bob", "<@123>", "<!channel>"])
def test_a_mention_is_rejected_as_a_placeholder_value_in_code(cli, value):
    run_broadcast(cli, "Use `{code}`", f"to,code\nqa:ann,{value}\n").assert_invalid_rows("invalid in code")


def test_an_email_address_is_accepted_as_a_placeholder_value_in_code(cli):
    assert run_broadcast(cli, "Use `{login}`", "to,login\nqa:ann,ann@example.com\n").status == 0


def test_send_and_broadcast_name_the_hooks_that_block_their_chat(cli):
    application = Messages.from_config("sendledger.toml")

    @application.before_send
    def redact(message):
        return "redacted"

    application.enqueue_sync("qa:ann", "first")
    for result in (cli("send", "qa:ann", "second"), run_broadcast(cli, "third", "to\nqa:ann\n")):
        assert "qa has 1 waiting for a worker with the hooks before_send:redact" in result.err
    assert cli.list_texts() == []
