"""Runs the contract suite on the adapter and harness in docs/writing-an-adapter.md."""

from tests.system.docs.pages import ROOT, list_code_blocks

PAGE = ROOT / "docs" / "writing-an-adapter.md"
ADAPTER, HARNESS = (block.source for block in list_code_blocks(PAGE) if block.language == "python")

_names = {"__name__": __name__}
for _source in ADAPTER, HARNESS:
    exec(compile(_source, str(PAGE), "exec"), _names)

TestParrot = _names["TestParrot"]


def test_example_adapter_has_under_sixty_lines():
    assert len(ADAPTER.strip().splitlines()) < 60
