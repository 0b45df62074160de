"""Prints what the bot does on the platform. Output is only appended, and every control character is escaped."""

import re
from itertools import chain, count
from pathlib import Path

from ...adapters.qa import PostedMessage
from ...adapters.qa.platform import Entry
from ...adapters.qa.updates import ReactionChange, Toast
from ...adapters.support.previews import PLACEHOLDER
from ...domain.content import Button
from ...domain.formatting import escape_control_characters
from ...testkit.sandbox.platform import DRAFT
from ..cli import output

PROMPT = "you> "
_INDENT = " " * len("bot> ")


def list_pressable_buttons(message: PostedMessage) -> list[Button]:
    return [button for button in chain.from_iterable(message.buttons) if not button.url]


class Transcript:
    def __init__(self, output_directory: Path) -> None:
        self.address = ""
        """The current chat. A message to any other shows its address."""
        self._output_directory = output_directory
        self._printed: dict[str, PostedMessage] = {}
        self.open_message: PostedMessage | None = None
        """The message on the last line, which has no line break yet so that a stream can extend it."""
        self.has_prompt = False
        """Whether the last line is a prompt that waits for input."""

    def close_line(self) -> None:
        if self.open_message is not None or self.has_prompt:
            output.print_unescaped("\n")
            self.open_message, self.has_prompt = None, False

    def print_prompt(self) -> None:
        if not self.has_prompt:
            self.close_line()
            output.print_unescaped(PROMPT)
            self.has_prompt = True

    def print_line(self, line: str) -> None:
        self.close_line()
        output.print_lines(line)

    def print_stderr(self, line: str) -> None:
        self.close_line()
        output.print_stderr(line)

    def print_entry(self, entry: Entry) -> None:
        match entry:
            case PostedMessage():
                self._print_message(entry)
            case ReactionChange():
                self.print_line(f"* the bot {'added' if entry.is_added else 'removed'} the reaction {entry.emoji}")
            case Toast():
                self.print_line(f"* toast: {entry.text}")

    def _print_message(self, message: PostedMessage) -> None:
        previous = self._printed.get(message.id)
        if message.deleted and message.kind != DRAFT:
            if self._printed.pop(message.id, None) is not None:
                self._print_text(message, "deleted")
                self.close_line()
            return
        if message.text == PLACEHOLDER and not (message.buttons or message.file):
            return
        self._printed[message.id] = message
        if (previous is None or previous.text != message.text) and not self._extend_line(message):
            self._print_text(message, None if previous is None else "edited")
        if previous is None:
            self._print_attachment(message)
        if message.buttons and (previous is None or previous.buttons != message.buttons):
            numbers = count(1)
            for row in message.buttons:
                labels = (f"{item.label}: {item.url}" if item.url else f"{next(numbers)}: {item.label}" for item in row)
                self.print_line(_INDENT + " ".join(f"[{label}]" for label in labels))

    def _extend_line(self, message: PostedMessage) -> bool:
        """Append the new text if `message` continues the last line, and return whether it does."""
        if (last := self.open_message) is None or not message.text.startswith(last.text):
            return False
        if last.id != message.id and (last.kind, last.chat) != (DRAFT, message.chat):
            return False
        self._append_text(message, message.text.removeprefix(last.text))
        return True

    def _print_text(self, message: PostedMessage, change: str | None) -> None:
        self.close_line()
        notes = [
            change,
            message.chat != self.address and f"to {message.chat}",
            message.visible_to and f"only for {message.visible_to}",
        ]
        label = ", ".join(note for note in notes if note)
        output.print_unescaped(escape_control_characters(f"bot ({label})> " if label else "bot> "))
        self._append_text(message, message.text)

    def _append_text(self, message: PostedMessage, text: str) -> None:
        output.print_unescaped(f"\n{_INDENT}".join(map(escape_control_characters, text.split("\n"))))
        self.open_message = message

    def _print_attachment(self, message: PostedMessage) -> None:
        if message.poll is not None:
            self.print_line(f"{_INDENT}[poll: {message.poll.question} {' / '.join(message.poll.options)}]")
        if message.file is not None:
            location = message.file if message.data is None else self._save_file(message.file, message.data)
            self.print_line(f"{_INDENT}[file: {location}]")

    def _save_file(self, name: str, data: bytes) -> str:
        """Write a new file in the output directory, whatever `name` contains. Return its path, or the error."""
        safe_name = re.sub(r"[^\w.-]", "_", name)[-50:]
        paths = (self._output_directory / f"{number}-{safe_name}" for number in count(1))
        path = next(path for path in paths if not path.exists(follow_symlinks=False))
        try:
            with path.open("xb") as file:
                file.write(data)
        except OSError as error:
            return f"cannot write {path}: {error.strerror}"
        return str(path)
