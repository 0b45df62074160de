"""Follows the tutorial or a guide in a real shell, as its reader does.

- A `python` block starts with `# NAME`, and is saved as that file. A `diff` block changes the one file that matches.
- In a `console` block, a line that starts with a prompt is typed, and the lines after it are its whole output. There
  `...` matches any text, and an id, a time or a process id matches any other.
- An `sh` block installs something, and is not run.
"""

import asyncio
import os
import pty
import re
import subprocess
import termios
from collections import deque
from contextlib import asynccontextmanager, suppress
from functools import partial

from tests.support.wait import wait_until
from tests.system.docs.pages import list_code_blocks

CHAT_PROMPT = "you> "
_INPUT_LINE = re.compile(rf"^(?:\$ |{CHAT_PROMPT})(.*)\n", re.MULTILINE)
_SHELL_PROMPT = re.compile(r"<exit (\d+)>")
_COLOR_OR_JOB_NOTICE = re.compile(r"\x1b\[[\d;]*m|^\[\d+\].*\n", re.MULTILINE)
_VARIABLE_VALUE = re.compile(r"\b[0-9a-f]{24}\b|\d{4}-\d\d-\d\dT[\d:.]+Z|(?<=process )\d+")


def matches_output(expected, actual):
    def normalize(text):
        return _VARIABLE_VALUE.sub("VALUE", " ".join(text.split()))

    pattern = ".*".join(re.escape(part.strip()) for part in normalize(expected).split("..."))
    return re.fullmatch(pattern, normalize(actual)) is not None


class Walkthrough:
    def __init__(self, page, directory, terminal, replacements):
        self._directory, self._terminal = directory, terminal
        self._output = b""
        self._steps = deque()
        for block in list_code_blocks(page):
            source = block.source.lstrip("\n")
            for old, new in replacements.items():
                source = source.replace(old, new)
            self._steps += self._parse_block(block.language, source)

    async def follow(self, *, until=None):
        """Perform the next steps, and stop before the input that starts with `until`, or at the end of the page."""
        while self._steps:
            _, perform = self._steps.popleft()
            await perform()
            if until is not None and self._steps and self._steps[0][0].startswith(until):
                return
        assert until is None, f"no remaining input starts with {until!r}"

    async def enter_line(self, line, expected=""):
        """Type `line`, wait for the next prompt, and compare the output. A failed command must print something."""
        os.write(self._terminal, f"{line}\n".encode())
        await self.wait_for_prompt()
        if line.endswith("&"):
            await self.wait_for_output(expected)
            return
        exit_status = _SHELL_PROMPT.search(self._output.decode())
        actual, self._output = self._get_text(), b""
        assert matches_output(expected, actual), f"{line!r} printed:\n{actual}\nexpected:\n{expected}"
        assert expected or exit_status is None or exit_status[1] == "0", f"{line!r} exited with {exit_status[1]}"

    async def wait_for_prompt(self):
        await wait_until(lambda: _SHELL_PROMPT.search(text := self._read()) or text.endswith(CHAT_PROMPT))

    async def wait_for_output(self, expected):
        """Consume `expected`, which a background job prints."""
        try:
            await wait_until(lambda: self._read().endswith(("\n", ">")) and matches_output(expected, self._get_text()))
        except AssertionError:
            raise AssertionError(f"the terminal shows:\n{self._get_text()}\nexpected:\n{expected}") from None
        self._output = b""

    def _read(self):
        with suppress(BlockingIOError):
            while True:
                self._output += os.read(self._terminal, 1 << 16).replace(b"\r", b"")
        return self._output.decode(errors="replace")

    def _get_text(self):
        return _COLOR_OR_JOB_NOTICE.sub("", _SHELL_PROMPT.sub("", self._output.decode())).removesuffix(CHAT_PROMPT)

    def _parse_block(self, language, source):
        if language == "console":
            preamble, *parts = _INPUT_LINE.split(source)
            assert not preamble, f"a console block must start with a prompt, got {preamble!r}"
            pairs = zip(parts[::2], parts[1::2], strict=True)
            return [(line, partial(self.enter_line, line, expected)) for line, expected in pairs]
        if language == "sh":
            return []
        return [("", partial({"python": self._save_file, "diff": self._apply_diff}[language], source))]

    async def _save_file(self, source):
        assert source.count("Telegram(") == source.count("Telegram(api_url="), "Telegram must be the fake server"
        (self._directory / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)

    async def _apply_diff(self, source):
        old, new = ("".join(line[1:] for line in source.splitlines(True) if line[0] != sign) for sign in "+-")
        [path] = [path for path in self._directory.glob("*.py") if old in path.read_text()]
        path.write_text(path.read_text().replace(old, new))


@asynccontextmanager
async def open_walkthrough(page, directory, environment, replacements):
    """Yield a `Walkthrough` of `page`, whose blocks have `replacements` applied. The shell's jobs end with it."""
    controller, terminal = pty.openpty()
    os.set_blocking(controller, False)
    attributes = termios.tcgetattr(terminal)
    attributes[3] &= ~termios.ECHO
    termios.tcsetattr(terminal, termios.TCSANOW, attributes)
    settings = {"PS1": "<exit $?>", "TERM": "dumb", "COLUMNS": "200", "LINES": "50", "HISTFILE": ""}
    shell = subprocess.Popen(
        ["bash", "--norc", "--noediting", "-i"],
        cwd=directory,
        env=environment | settings,
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
    )
    try:
        walkthrough = Walkthrough(page, directory, controller, replacements)
        await walkthrough.wait_for_prompt()
        await walkthrough.wait_for_output("")
        await walkthrough.enter_line("trap 'kill -9 $(jobs -p)' EXIT")
        yield walkthrough
    finally:
        # Closing the terminal ends a foreground command, and the shell, which kills its jobs.
        os.close(controller)
        os.close(terminal)
        await asyncio.to_thread(shell.wait)
