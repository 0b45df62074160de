from sendledger.domain.live.state import Live
from sendledger.domain.live.transitions import LIVE, LIVE_PHASES
from sendledger.domain.outbound import reconciliation, unknown_outcome_policy
from sendledger.testkit.machines.live import LiveMachine
from tests.domain.machines import assert_machine_covers, assert_machine_fails


def test_live_invariants_hold_in_every_phase():
    topics = [transition.trigger for transition in LIVE.transitions]
    assert_machine_covers(LiveMachine, LIVE_PHASES, topics, lambda state: state.live and state.live.phase)


def test_machine_detects_undeleted_preview(monkeypatch):
    monkeypatch.setattr(Live, "_retain_previews", lambda live, count: live)
    assert_machine_fails(LiveMachine, match=r"exactly once|remains")


def test_machine_detects_cleanup_inside_late_arrival_window(monkeypatch):
    for module in (reconciliation, unknown_outcome_policy):
        monkeypatch.setattr(module, "get_remaining_late_arrival_wait", lambda *_: 0.0)
    assert_machine_fails(LiveMachine, match=r"exactly once|remains|can still arrive")
