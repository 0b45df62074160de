import pytest

from benchmarks import sample_text
from benchmarks.scenario import RATE, SUBJECT_NAME, Ratio
from benchmarks.scenarios import SCENARIOS
from benchmarks.workload import compute_rate

# With default options, one 502 can take 35 seconds. The system tests run these scenarios with short timeouts.
SLOW_SCENARIO_NAMES = ("exactly-once", "shared-token")
POSTGRES_SCENARIO_NAMES = ("postgres", "scaling", "tenants", "audit-postgres")
SCENARIO_NAMES = [
    pytest.param(name, marks=pytest.mark.postgres) if name in POSTGRES_SCENARIO_NAMES else name
    for name in SCENARIOS
    if name not in SLOW_SCENARIO_NAMES
]


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_scenario_returns_the_metrics_of_its_targets(name, tmp_path, request):
    if request.node.get_closest_marker("postgres"):
        request.getfixturevalue("postgres_installed")
    scenario = SCENARIOS[name]
    for implementation in [
        entry for entry in scenario.implementations if entry.name == SUBJECT_NAME
    ] or scenario.implementations:
        (directory := tmp_path / implementation.name).mkdir()
        assert {target.metric for target in scenario.targets} <= implementation.measure(20, directory).keys()


def test_lost_message_fails_the_measurement():
    with pytest.raises(RuntimeError, match="19 arrived"):
        compute_rate(20, 19, 1.0)


def test_a_ratio_compares_medians_with_the_fastest_peer():
    rates = {SUBJECT_NAME: [10, 50, 900], "slow": [1, 1, 99], "fast": [20, 20, 20]}
    results = {name: [{RATE: value} for value in runs] for name, runs in rates.items()}
    assert Ratio(["slow", "fast"], at_least=3).evaluate(results) == ("sendledger / fast", "2.50x", "at least 3x", False)


def test_messages_differ_and_have_200_bytes():
    texts = sample_text.create_texts(500)
    assert len(set(texts)) == 500
    assert {len(text.encode()) for text in texts} == {200}
