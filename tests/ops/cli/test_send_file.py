import asyncio
from types import SimpleNamespace

import pytest

from sendledger.messages.admin.state import State
from sendledger.messages.broadcast import BroadcastProgress
from sendledger.ops.cli import broadcast
from tests.support.wait import wait_until

CLEAN = 'to,text\nqa:ann,"Hi, é\nsecond"\nqa:bob,Ping\nqa:bob,Ping\n'
TEXTS = ["Hi, é\nsecond", "Ping", "Ping"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        'Mailing for May;;\n\n TEXT ;Name;To\n"Hi, é\nsecond";A;qa:ann\n;;\nPing ;B; qa:bob\nPing;C;qa:bob',
        'to\ttext\tkey\nqa:bob\tPing\t\nqa:bob\tPing\nqa:ann\t"Hi, é\nsecond"\t\n',
        '{"To":"qa:ann","text":"Hi, é\\nsecond","n":1}\n\n' + '{"to":"qa:bob","text":"Ping","key":null}\r\n' * 2,
    ],
)
def test_reformatted_file_sends_no_duplicate(cli, content):
    assert cli.send_file(CLEAN).out == "3 sent\n"
    again = cli.send_file(content)
    assert (again.status, again.out) == (0, "nothing new; from earlier runs: 3 sent\n")
    assert "skipped 3 rows" in again.err
    assert sorted(cli.list_texts()) == TEXTS


def test_second_run_sends_only_appended_rows(cli):
    cli.send_file(CLEAN)
    rows = cli.send_file(CLEAN + "qa:bob,Ping\n", "--json").objects
    assert [(row["line"], row["skipped"]) for row in rows] == [(2, True), (4, True), (5, True), (6, False)]
    assert cli.list_texts("bob") == ["Ping"] * 3


def test_new_key_prefix_resends_the_file_once(cli):
    for arguments in [(), ("--key", "june"), ("--key", "june")]:
        cli.send_file("to,text,key\nqa:ann,a,k\nqa:ann,b,\n", *arguments)
    assert cli.list_texts() == ["a", "b", "a", "b"]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (CLEAN + "nowhere:x,Hi\n", 6, "unknown channel"),
        (CLEAN + "qa:ann,\n", 6, "'text' is missing"),
        (CLEAN + "qa:ann,Hello, world\n", 6, "more cells"),
        (CLEAN + 'qa:ann,"never closed\nqa:bob,x\n', 6, "quoted cell"),
        pytest.param(CLEAN + "qa:ann," + "x" * (2**20 + 1), 6, "over the limit", id="oversized"),
        ("to,text,key\nqa:ann,a,k\nqa:ann,b,k\n", 3, "line 2"),
        ("to,text,key\nqa:ann,a,new\nqa:ann,b,taken\n", 3, "already used"),
        ("to,text,key\nqa:ann,Hello, Ann\n", 2, "may continue"),
        ("to,text,Text\nqa:ann,a,b\n", 1, "twice"),
        ("qa:ann,a\n", 1, "needs a header"),
        ("\n", 1, "empty"),
        ('{"to":"qa:ann","text":"a"}\n{"to":"qa:ann"\n', 2, "not JSON Lines"),
        ('{"to":"qa:ann","text":"a"}\n{"to":"qa:ann","text":5}\n', 2, "must be a string"),
        ('{"to":"qa:ann","text":"\\ud800"}\n', 1, "UTF-8"),
        ('[{"to":"qa:ann","text":"a"}]', 1, "one object"),
    ],
)
def test_invalid_row_is_rejected_before_anything_is_recorded(cli, content, line, cause):
    cli("send", "qa:ann", "first", "--key", "taken", "--no-wait")
    cli.send_file(content).assert_invalid_rows(f"line {line}:", cause)
    assert cli.list_field("key") == ["taken"]


def test_failed_row_is_reported_and_other_rows_are_sent(cli, telegram):
    telegram.configure(2, blocked=True)
    (cli.directory / "rows").write_text("to,text\ntg:1,a\ntg:2,b\ntg:3,c\n")
    result = cli("send", "--file", "rows")
    assert result.status == 1 and result.out.startswith("line 3: failed ") and result.out.endswith("2 sent, 1 failed\n")
    assert [telegram.texts(chat) for chat in (1, 2, 3)] == [["a"], [], ["c"]]


def test_poller_reads_one_window_of_pending_rows(cli, monkeypatch):
    window_sizes, results = [], State.results

    async def count_ids(self, ids):
        # The timeout restarts at the first result, so it cannot expire before the first row is sent.
        await wait_until(lambda: self.list(status="sent"))
        window_sizes.append(len(ids))
        return await results(self, ids)

    monkeypatch.setattr(State, "results", count_ids)
    cli.configure('[channels.qa]\ntype = "qa"\nchat_rate = 0.001\n')
    result = cli.send_file("to,text\n" + "qa:ann,x\n" * 2000, "--timeout", "0.5")
    assert result.out == "1,999 queued, 1 sent\n"
    assert sum(window_sizes) < 5 * 2000


def test_json_reports_each_address_as_written(cli, telegram):
    rows = cli.send_file("to,text,key\ntg:1,a,x\ntg:@SomeName,b,y\n", "--json", "--no-wait").objects
    assert [(row["line"], row["to"], row["key"]) for row in rows] == [(2, "tg:1", "x"), (3, "tg:@SomeName", "y")]
    assert cli.list_field("to") == ["tg:1", "tg:@somename"]


def test_a_broadcast_sleeps_in_proportion_to_its_poll(monkeypatch):
    async def read_progress(key):
        clock[0] += 2.0
        return BroadcastProgress(key, {statuses.pop(): 1}, True, None)

    async def record_sleep(seconds):
        sleeps.append(seconds)

    clock, statuses, sleeps = [0.0], ["sent", "pending"], []
    monkeypatch.setattr(broadcast, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(broadcast, "asyncio", SimpleNamespace(sleep=record_sleep))
    asyncio.run(broadcast._wait_for_broadcast(SimpleNamespace(broadcast=read_progress), "k"))
    assert sleeps == [2.0 * broadcast.SLEEP_FACTOR]
