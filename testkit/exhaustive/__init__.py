"""Explores every state that the production deciders can reach within given bounds."""

from .bounds import SCENARIOS, Bounds, InboundScenario, Scenario
from .inbound import InboundModel
from .live import LiveModel
from .outbound import OutboundModel
from .search import Budget, Counterexample, Exploration, explore

__all__ = ["SCENARIOS", "Bounds", "Counterexample", "Exploration", "Scenario", "check_scenario"]


def check_scenario(scenario: Scenario | InboundScenario, bounds: Bounds) -> Exploration:
    if not __debug__:
        raise RuntimeError("the invariants are assert statements, so Python must run without -O")
    if isinstance(scenario, InboundScenario):
        return explore(InboundModel(scenario, bounds), Budget(bounds.faults, bounds.commands))
    if scenario.is_live:
        return explore(LiveModel(scenario, bounds), Budget(bounds.live_faults, bounds.commands))
    return explore(OutboundModel(scenario, bounds), Budget(bounds.faults, bounds.commands))
