"""Check the programs in `cases/`, the examples and the tutorial's bot with one `mypy --strict` run.

Each misuse carries `# type: ignore[code]`. Strict mode reports an unused ignore, so a misuse that mypy accepts fails
the test, as does correct use that it rejects. The programs are never executed.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.docs.pages import ROOT, list_code_blocks

CASES = sorted(Path(__file__).with_name("cases").glob("*.py"))
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.timeout(600)
def test_mypy_accepts_correct_use_and_rejects_each_misuse(tmp_path):
    model, bot, *_ = (block for block in list_code_blocks(ROOT / "docs/tutorial.md") if block.language == "python")
    (tmp_path / "model.py").write_text(model.source)
    (tmp_path / "bot.py").write_text(bot.source)
    # Running in the repository root shares the configuration and the cache of `make check`.
    command = [sys.executable, "-m", "mypy", "--strict", *CASES, *EXAMPLES, *tmp_path.iterdir()]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
