import pytest

from sendledger.ops.demo import scenario


@pytest.fixture
def demo_cli(cli, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(cli.directory))
    return cli


def test_demo_posts_each_part_of_the_answer_once(demo_cli):
    result = demo_cli("demo")
    assert result.status == 0 and "outcome unknown" in result.out and "FAILED" not in result.out
    (demo_cli.directory,) = demo_cli.directory.glob("sendledger-demo-*")
    assert str(demo_cli.directory) in result.out
    assert demo_cli.list_texts() == list(scenario.ANSWER)


def test_demo_fails_if_the_interrupted_part_is_sent_again(demo_cli, monkeypatch):
    settings = 'reconcile = false\non_unknown = "resend"\nmax_resends = 2\n'
    monkeypatch.setattr(scenario, "_CONFIG_TEMPLATE", scenario._CONFIG_TEMPLATE + settings)
    result = demo_cli("demo")
    assert result.status == 1
    assert "FAILED that post was found" in result.out and "FAILED the chat shows" in result.out


async def test_each_check_fails_for_a_snapshot_that_violates_it(tmp_path):
    runner = scenario.DemoRunner(tmp_path)
    snapshots = [await runner.run_bot(crash_point) for crash_point in ("before_send", "before_receipt", "none")]
    violations = [
        (1, {"exit_status": 0}),
        (0, {"is_update_acknowledged": False}),
        (0, {"answer_text": ""}),
        (1, {"receipt_count": 2}),
        (2, {"history": snapshots[1].history}),
        (2, {"chat": snapshots[2].chat[::-1]}),
        (2, {"counts": snapshots[1].counts}),
    ]
    for check, (index, fields) in zip(scenario.evaluate_checks(*snapshots), violations, strict=True):
        changed = [*snapshots[:index], snapshots[index]._replace(**fields), *snapshots[index + 1 :]]
        assert [name for name, has_passed in scenario.evaluate_checks(*changed).items() if not has_passed] == [check]
