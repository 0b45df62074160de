"""`sendledger chat`."""

import asyncio
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from ...domain.errors import InvalidInput
from .output import print_stderr
lazy from ...messages.loader import load_application
lazy from ...messages.signals import run_until_signal
lazy from ...testkit.sandbox.loader import load_with_placeholders
lazy from ..chat.session import ChatSession


def run_chat(
    target: Annotated[str, typer.Argument(metavar="MODULE:NAME", help="Your Messages object.")],
    chat: Annotated[
        str | None, typer.Option(metavar="CHANNEL_OR_ADDRESS", help="The chat.  [default: one on the first channel]")
    ] = None,
    sender: Annotated[str | None, typer.Option(metavar="ID", help="Your user id in that chat.")] = None,
    output_directory: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the bot's files here.  [default: deleted at exit]")
    ] = None,
) -> None:
    """Talk to your bot in the terminal, on a temporary ledger. Needs no account."""
    messages, unset_names = load_with_placeholders(partial(load_application, target))
    if unset_names:
        print_stderr(f"using a placeholder for {', '.join(unset_names)}")
    with TemporaryDirectory(prefix="sendledger-chat-") as name:
        directory, is_interactive = Path(name), sys.stdin.isatty()
        session = ChatSession(target, messages, directory, output_directory or directory, is_interactive=is_interactive)
        session.select_chat(chat or session.channel_names[0], sender)
        try:
            (output_directory or directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot create --output-directory {output_directory}: {error.strerror}") from None
        if is_interactive:
            print_stderr("Type a message, or :help for the commands. Ctrl-C exits.")
        asyncio.run(run_until_signal(nullcontext(), session.run))
