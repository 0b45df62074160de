"""`sendledger demo`."""

import shutil
import sys
import tempfile
from pathlib import Path
from shlex import quote

import typer

from ...domain.formatting import format_count
from .options import EXIT_FAILED, ConfigPath
from .output import format_counts, print_lines, print_styled, print_table
lazy from ..demo import scenario
lazy from . import timeline


async def run_demo(config: ConfigPath = None) -> None:
    """Kill a bot while it answers, and show its recovery. Needs no account."""
    runner = scenario.DemoRunner(Path(tempfile.mkdtemp(prefix="sendledger-demo-")))
    _print_heading(f'1. A user asks "{scenario.QUESTION}". The bot is killed before it can send its answer')
    first = await runner.run_bot("before_send")
    _print_snapshot("The update is already acknowledged, so the platform will not deliver it again.", first)
    _print_heading("2. A new process sends the answer from the ledger, and is killed too")
    second = await runner.run_bot("before_receipt")
    _print_snapshot("SIGKILL arrives after a part is posted, and before its receipt is recorded.", second)
    _print_heading("3. A third process looks for that part in the chat, and sends the rest")
    final = await runner.run_bot("none")
    phases = ["process 2"] * second.receipt_count
    phases += ["process 2, no receipt"] * (len(second.chat) - second.receipt_count) + ["process 3"] * len(final.chat)
    rows = [(post.id, phase, post.text) for post, phase in zip(final.chat, phases, strict=False)]
    styles = ["yellow" if text == scenario.INTERRUPTED_PART else "" for _, _, text in rows]
    print_table(("ID", "POSTED BY", "TEXT"), rows, styles=styles, indent=3)

    _print_heading("4. The history of the answer")
    timeline.print_steps(final.history, indent=3, elapsed=True)

    _print_heading("5. Checks")
    checks = scenario.evaluate_checks(first, second, final)
    for check, has_passed in checks.items():
        print_styled(f"   {'ok    ' if has_passed else 'FAILED'} {check}", "green" if has_passed else "bold red")
    print_lines(
        "",
        f"The files are kept in {runner.directory}. To browse this ledger, or send to it, start the console:",
        f"   {_get_program()} console --work --config {quote(str(runner.config))}",
    )
    if not all(checks.values()):
        raise typer.Exit(EXIT_FAILED)


def _get_program() -> str:
    """Return the command as it was invoked, because `make demo` does not put it on the PATH."""
    path = Path(sys.argv[0])
    if path.name != "sendledger":
        return f"{quote(sys.executable)} -m sendledger"
    return "sendledger" if shutil.which("sendledger") == str(path) else quote(str(path))


def _print_snapshot(description: str, snapshot: scenario.DemoSnapshot) -> None:
    posts = format_count(len(snapshot.chat), "post")
    print_lines(f"   {description}", f"   The chat shows {posts}. The ledger has {format_counts(snapshot.counts)}.")


def _print_heading(text: str) -> None:
    print_lines("")
    print_styled(text, "bold")
