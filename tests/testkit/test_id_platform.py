"""The simulator's scripted scenarios for reconciliation by message id, and the deliberate bugs that they detect."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from sendledger.adapters.support import id_search
from sendledger.adapters.support.id_search import QuotedMessage
from sendledger.domain.actions import CallPlatform
from sendledger.domain.outbound import reconciliation
from sendledger.domain.receipt import ReceiptPart
from sendledger.replay import adapter_client
from sendledger.testkit.simulation import simulate
from sendledger.testkit.simulation.environment import SimulationEnvironment
from sendledger.testkit.simulation.id_invariants import IdChecker
from sendledger.testkit.simulation.id_platform import GROUP, IdPlatform
from sendledger.testkit.simulation.id_scenarios import SCENARIOS, get_scenario_seed, select_scenario
from tests.testkit.test_deliberate_bugs import wrap
from tests.testkit.test_simulation import SEEDS

BUGS = []


def violates(scenario, description):
    return lambda bug: BUGS.append(pytest.param(bug, scenario, description, id=bug.__name__))


def change_known_messages(patch, change):
    read = adapter_client.read_known_messages
    patch.setattr(adapter_client, "read_known_messages", lambda *args, **kwargs: change(read(*args, **kwargs)))


def change_attribution(patch, old, new):
    wrap(patch, id_search._Search, "_attribute", lambda original, *arguments: original(*arguments).replace(old, new))


@violates("gap", "P4: b0p0 appears 2 times")
def conclude_absence_without_upper_bound(patch):
    async def find_end_of_sequence(original, self):
        top_id = await original(self)
        if self._check.is_settled:
            self._progress.upper_bound, self._progress.has_passed_control = top_id, True
        return top_id

    wrap(patch, id_search._Search, "_find_end_of_sequence", find_end_of_sequence)


@violates("gap and later message", "P4: b0p0 appears 2 times")
def take_lower_bound_from_later_id(patch):
    def change(known):
        return known._replace(ids=[id._replace(timing="before") if id.timing == "during" else id for id in known.ids])

    change_known_messages(patch, change)


@violates("unprobeable chat", "P4: b0p0 appears 2 times")
def skip_positive_control(patch):
    async def run_control(self, known_ids):
        self._progress.has_passed_control = True

    patch.setattr(id_search._Search, "_run_control", run_control)


@violates("other program", "which is another message")
def believe_candidate_without_reading_it(patch):
    async def post_placeholder(original, self, reply_to):
        if reply_to is None:
            await original(self, reply_to)
        else:
            self._progress.quotes[reply_to] = QuotedMessage(ReceiptPart(str(reply_to))), "unit"

    wrap(patch, id_search._Search, "_post_placeholder", post_placeholder)


@violates("other program", "which is not a placeholder")
def delete_unattributed_candidate(patch):
    change_attribution(patch, "ambiguous", "placeholder")


@violates("lost placeholder", "remains, and the history does not say so")
def ignore_lost_placeholder(patch):
    change_attribution(patch, "placeholder", "unrelated")


@violates("lost request", "is requested before it is committed")
def post_placeholder_without_recording_it(patch):
    def decide_check(original, *arguments):
        if isinstance(action := original(*arguments), CallPlatform):
            return replace(action, check=replace(action.check, may_post_placeholder=True))
        return action

    wrap(patch, reconciliation, "decide_check", decide_check)


@violates("lost request", "although nothing prevented its reconciliation")
def give_up_instead_of_posting_placeholder(patch):
    patch.setattr(reconciliation, "MAX_PLACEHOLDERS", 0)


@violates("equal texts", "which is another message")
def ignore_other_unconfirmed_posts(patch):
    change_known_messages(patch, lambda known: known._replace(unconfirmed_posts=()))


def test_fixed_seeds_run_every_scenario():
    assert set(map(select_scenario, SEEDS)) >= set(SCENARIOS.values())


@pytest.mark.parametrize(("bug", "scenario", "description"), BUGS)
def test_scenario_detects_bug(bug, scenario, description, monkeypatch):
    bug(monkeypatch)
    violations = simulate(get_scenario_seed(scenario)).broken
    assert any(description in violation for violation in violations), violations


@pytest.mark.parametrize(("has_earlier_id", "expected_invariants"), [(False, []), (True, ["P4"])])
def test_hold_of_absent_unit_is_allowed_only_without_earlier_id(has_earlier_id, expected_invariants, monkeypatch):
    # The range is then too large with an earlier id too, which is a bug that the checker must report.
    monkeypatch.setattr(id_search, "MAX_PROBES_PER_CHECK", 0)
    monkeypatch.setattr(id_search, "MAX_RANGE_SIZE", -20_000)
    with closing(SimulationEnvironment(0, min_timer_delay=0.1)) as env:
        platform, invariants = IdPlatform(env, "one", {"live": "partial"}), []
        IdChecker(platform, lambda invariant, _: invariants.append(invariant))
        messages = env.create_messages(env.external, {"one": platform.create_adapter()})

        async def send():
            async with messages:
                if has_earlier_id:
                    await messages.send(f"one:{GROUP}", "first")
                platform.first_faults["send"] = "lost_request"
                return await messages.send(f"one:{GROUP}", "second")

        task = env.external.create_task(send())
        env.scheduler.run(60, task.done)
        assert env.log.outbound[task.result().id].is_held
        assert invariants == expected_invariants
