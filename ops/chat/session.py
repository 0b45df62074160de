"""Turns input lines into events on the simulated platform, and supervises the bot's process."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from threading import Thread
from typing import Any

from msgspec.structs import replace

from ...adapters.qa.platform import Entry
from ...domain.errors import InvalidInput
from ...messages import Messages
from ...messages.attachments import load_attachment
from ...messages.signals import wait_for_first
from ...testkit.sandbox.binding import list_listening_channels
from ...testkit.sandbox.platform import SimulatedPlatform
from ...testkit.sandbox.sample_chats import find_sample_address
from ...testkit.sandbox.worker import PLATFORM_FILE
from .bot_process import BotProcess
from .transcript import PROMPT, Transcript, list_pressable_buttons

HELP = """\
:press NUMBER_OR_LABEL    Press a button in this chat
:file PATH [CAPTION]      Send a file
:chat CHANNEL_OR_ADDRESS  Continue in another chat
:sender ID                Continue as another user
:crash                    Kill the bot with SIGKILL, and restart it
:crash next               Do that as soon as it starts to answer your next message
:wait                     Wait until the bot is idle
:quit                     Exit at once
::TEXT                    Send a message that starts with a colon"""

_POLL_SECONDS = 0.02
_IDLE_CHECK_SECONDS = 0.1
_FILE_ARGUMENT = re.compile(r"""(?:["'](.+?)["'](?!\S)|(\S+))\s*(.*)""")


class _ObservedPlatform(SimulatedPlatform):
    def __init__(self, path: Path, on_entry: Callable[[Entry], None]) -> None:
        super().__init__(path)
        self._on_entry = on_entry

    def _apply_entry(self, entry: Entry) -> None:
        super()._apply_entry(entry)
        self._on_entry(entry)


class ChatSession:
    """Unless `is_interactive`, each event waits until the bot is idle, and an invalid line raises `InvalidInput`."""

    _bot: BotProcess

    def __init__(
        self, target: str, messages: Messages, directory: Path, output_directory: Path, *, is_interactive: bool
    ) -> None:
        self._target, self._directory, self._is_interactive = target, directory, is_interactive
        self._transcript = Transcript(output_directory)
        self._platform = _ObservedPlatform(directory / PLATFORM_FILE, self._transcript.print_entry)
        self._platform.channels = messages.channels
        self.channel_names = list_listening_channels(messages)
        if not self.channel_names:
            raise InvalidInput(f"{target} receives nothing: it needs a handler, and a channel that can receive")
        self._sender: str | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._received_line_count = self._processed_line_count = self._event_count = 0
        self._is_crash_scheduled = False
        self._commands: dict[str, Callable[[str], None]] = {
            "press": self._press_button,
            "file": self._send_file,
            "chat": self._change_chat,
            "sender": self._change_sender,
        }

    def select_chat(self, chat: str, sender: str | None = None) -> None:
        """`chat` is an address or a channel's name. Raises `InvalidInput` if the bot does not receive there."""
        channel, colon, _ = chat.partition(":")
        if channel not in self.channel_names:
            raise InvalidInput(f"the chat must be on one of the channels {self.channel_names}, got {chat!r}")
        address = chat if colon else find_sample_address(channel, self._platform.channels[channel])
        self._transcript.address = self._platform.format_address(*self._platform.parse_address(address))
        self._sender = sender

    async def run(self) -> None:
        """Read stdin until its end or `:quit`. Raises `NotRunning` if the bot's process exits."""
        self._bot = await BotProcess.start(self._target, self._directory, self._print_log_line)
        try:
            await self._bot.wait_until_idle()
            self._print_chat()
            self._watcher = asyncio.create_task(self._watch_bot())
            await wait_for_first(self._process_input(), self._follow_platform())
        finally:
            await self._kill_bot()
            self._transcript.close_line()

    async def _follow_platform(self) -> None:
        while True:
            self._platform.sync()
            if self._watcher is not None and self._watcher.done():
                self._watcher.result()
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch_bot(self) -> None:
        """Whenever the bot is idle, end the last line, which no stream can extend then, and prompt on a terminal."""
        while True:
            message, line_count = self._transcript.open_message, self._processed_line_count
            await self._bot.wait_until_idle()
            self._platform.sync()
            # A newer message may have started after the bot's answer.
            if self._transcript.open_message is message:
                if self._is_interactive and line_count == self._received_line_count:
                    self._transcript.print_prompt()
                else:
                    self._transcript.close_line()
            await asyncio.sleep(_IDLE_CHECK_SECONDS)

    async def _process_input(self) -> None:
        async for line in _read_lines():
            self._received_line_count += 1
            self._transcript.has_prompt = False  # The terminal has echoed the line break.
            if line.strip() == ":quit":
                return
            try:
                await self._process_line(line)
            except InvalidInput as error:
                if not self._is_interactive:
                    raise
                self._transcript.print_stderr(f"error: {error}")
            self._processed_line_count += 1
        await self._wait_until_idle()

    async def _process_line(self, line: str) -> None:
        if line.strip() == ":crash":
            await self._restart_bot()
            return
        if line.strip() == ":wait" or not self._is_interactive:
            await self._wait_until_idle()
        if line.strip() in (":wait", ""):
            return
        if not self._is_interactive:
            self._transcript.print_line(PROMPT + line)
        name, _, argument = line[1:].strip().partition(" ")
        event_count = self._event_count
        if not line.startswith(":") or line.startswith("::"):
            self._post_user_message(line.removeprefix(":"))
        elif name == "help":
            for help_line in HELP.splitlines():
                self._transcript.print_line(help_line)
        elif (name, argument.strip()) == ("crash", "next"):
            self._is_crash_scheduled = True
        elif name in self._commands and argument:
            self._commands[name](argument.strip())
        else:
            raise InvalidInput(f"{line!r} is not a complete command: :help lists them")
        if self._is_crash_scheduled and self._event_count > event_count:
            self._is_crash_scheduled = False
            await wait_for_first(self._wait_for_text(), self._wait_until_idle())
            await self._restart_bot()

    def _post_user_message(self, text: str, **fields: Any) -> None:
        self._platform.say(self._transcript.address, text, sender=self._sender, **fields)
        self._event_count += 1

    def _press_button(self, choice: str) -> None:
        """A number refers to the newest message with buttons, and a label to the newest that has it."""
        messages = [post for post in reversed(self._platform.shown(self._transcript.address)) if post.buttons]
        for message in messages:
            labels = [button.label for button in list_pressable_buttons(message)]
            by_number = {str(number): label for number, label in enumerate(labels, 1) if message is messages[0]}
            if (label := by_number.get(choice, choice)) in labels:
                self._platform.press(message, label, sender=self._sender)
                self._event_count += 1
                return
        raise InvalidInput(f"{self._transcript.address} has no button {choice!r}")

    def _send_file(self, argument: str) -> None:
        match = _FILE_ARGUMENT.fullmatch(argument)
        assert match is not None
        quoted_path, path, caption = match.groups()
        attachment, data = load_attachment(Path(quoted_path or path))
        assert data is not None
        uploaded = self._platform.upload(data, attachment.name, attachment.kind)
        self._post_user_message(caption, attachments=(replace(uploaded, content_type=attachment.content_type),))

    def _change_chat(self, chat: str) -> None:
        self.select_chat(chat)
        self._print_chat()

    def _change_sender(self, sender: str) -> None:
        self._sender = sender
        self._print_chat()

    def _print_chat(self) -> None:
        address = self._transcript.address
        sender = self._sender or self._platform.get_default_sender(*self._platform.parse_address(address))
        self._transcript.print_line(f"* you are {sender} in {address}")

    def _print_log_line(self, line: str) -> None:
        self._transcript.print_stderr(f"log: {line}")

    async def _wait_until_idle(self) -> None:
        await self._bot.wait_until_idle()
        self._platform.sync()
        self._transcript.close_line()

    async def _wait_for_text(self) -> None:
        """Return once the transcript has new text from the bot."""
        message = self._transcript.open_message
        while self._transcript.open_message in (message, None):
            await asyncio.sleep(_POLL_SECONDS)

    async def _restart_bot(self) -> None:
        await self._kill_bot()
        self._transcript.print_line(f"* killed process {self._bot.pid} with SIGKILL; restarting")
        self._bot = await BotProcess.start(self._target, self._directory, self._print_log_line)
        self._watcher = asyncio.create_task(self._watch_bot())

    async def _kill_bot(self) -> None:
        if (watcher := self._watcher) is not None:
            self._watcher = None
            watcher.cancel()
            await asyncio.gather(watcher, return_exceptions=True)
        # Under the lock, the process cannot be in the middle of an entry.
        with self._platform.lock():
            self._bot.kill()
        await self._bot.wait_for_exit()
        self._platform.sync()


async def _read_lines() -> AsyncIterator[str]:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes]()

    def read_stdin() -> None:
        # Unbuffered, because a daemon thread that holds a buffer's lock aborts the interpreter's exit.
        with suppress(RuntimeError), open(0, "rb", buffering=0, closefd=False) as file:
            for line in chain(file, [b""]):
                loop.call_soon_threadsafe(lines.put_nowait, line)

    Thread(target=read_stdin, daemon=True).start()
    while line := await lines.get():
        yield line.decode(errors="replace").rstrip("\r\n")
