"""Each module defines one `SCENARIO`. They run in this order."""

from importlib import import_module

_MODULE_NAMES = """
    many_conversations one_conversation telegram adapters interfaces replies kills exactly_once shared_token
    faulty_chat random_errors outage steps questions replay
    streams long_answer stored_bytes backlog history audit audit_postgres folding postgres scaling tenants shapes
    markdown footprint soak
"""
_MODULES = [import_module(f".{name}", __name__) for name in _MODULE_NAMES.split()]
SCENARIOS = {module.SCENARIO.name: module.SCENARIO for module in _MODULES}
