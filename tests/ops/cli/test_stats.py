import csv
import io

import pytest

from tests.messages.admin.random_history import RandomHistory
from tests.store.helpers import open_store


@pytest.fixture
def outcomes(cli):
    history, store = RandomHistory(1, day_count=2), open_store(f"sqlite:///{cli.directory}/sendledger.db")
    history.write(store, 60)
    store.database.close()
    return history.outcomes


def test_table_json_and_csv_have_the_same_counts(cli, outcomes):
    arguments = ("stats", "--since", "2025-12-01", "--until", "1h", "--channel", "sms", "--by", "channel,month")
    sent_count = sum(outcome[1:4] == ("sms", "outbound", "sent") for outcome in outcomes)
    header, line = map(str.split, cli(*arguments).out.splitlines())
    assert (header[:3], line[:3]) == (["CHANNEL", "MONTH", "SENT"], ["sms", "2025-12", str(sent_count)])
    [record] = cli(*arguments, "--json").objects
    assert (record["start"], record["outcomes"]["sent"]) == ("2025-12-01T00:00:00.000Z", sent_count)
    [row] = csv.DictReader(io.StringIO(cli(*arguments, "--csv").out))
    assert (row["sent"], row["failures_auth"], row["delay_p95"]) == (str(sent_count), "0", str(record["delay_p95"]))
    assert int(row["failures_transient"]) == record["failures"]["transient"]


def test_table_of_several_groups_ends_with_their_total(cli, outcomes):
    total = cli("stats", "--by", "direction", "--by", "day").out.splitlines()[-1].split()
    assert total[:2] == ["total", str(sum(outcome.name == "sent" for outcome in outcomes))]
    assert cli("stats").out.splitlines()[1].split() == total[1:]


def test_empty_period_has_a_total_of_zero_and_invalid_options_are_rejected(cli, outcomes):
    assert cli("stats", "--since", "1h")[:3] == (0, "", "no outcomes\n")
    assert cli("stats", "--since", "1h", "--json").objects[0]["outcomes"]["sent"] == 0
    cli("stats", "--by", "dya").assert_rejected("dya", "day")
    cli("stats", "--since", "1d", "--until", "2d").assert_rejected("since", "until")
    cli("stats", "--json", "--csv").assert_rejected("not both")
