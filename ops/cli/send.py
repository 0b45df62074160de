"""The arguments of `sendledger send`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from ...domain.errors import InvalidInput
from ...domain.limits import MAX_TEXT_BYTES, MIB
from .bootstrap import require_config
from .log_output import log_to_stderr
from .options import EXIT_FAILED, AsJson, Attach, ConfigPath, DryRun, Encoding, NoWait, Plain, Tags
lazy from ...domain.relation import System
lazy from ...messages.options import SendOptions
lazy from .batch_files import open_record_file
lazy from .send_runner import SendCommandOptions, send_file, send_one

STDIN = "-"


async def send_messages(
    address: Annotated[str | None, typer.Argument(metavar="ADDRESS", help="channel:target, as in tg:12345.")] = None,
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="Markdown, or - to read it from stdin.")] = None,
    file: Annotated[str | None, typer.Option(metavar="F", help="CSV or JSON Lines: to, text, optional key.")] = None,
    encoding: Encoding = None,
    key: Annotated[
        str | None, typer.Option(metavar="K", help="The idempotency key. With --file, a prefix for every row's key.")
    ] = None,
    no_wait: NoWait = False,
    plain: Plain = False,
    attach: Attach = None,
    attach_images: Annotated[bool, typer.Option("--attach-images", help="Attach the text's http(s) images.")] = False,
    tag: Tags = None,
    silent: Annotated[bool, typer.Option("--silent", help="Deliver without a notification sound.")] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The longest wait for the next outcome.")] = 60,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    config: ConfigPath = None,
) -> None:
    """Send one message, or a file of them."""
    if not timeout >= 0:
        raise InvalidInput(f"--timeout must be 0 or more seconds, got {timeout}")
    if key == "":
        raise InvalidInput("--key is empty")
    if encoding is not None and file is None:
        raise InvalidInput("--encoding applies only to --file")
    options = SendOptions(
        plain=plain, silent=silent, attach_images=attach_images, tags=tag or (), relation=System("cli")
    )
    command = SendCommandOptions(None if no_wait else timeout, as_json, dry_run)
    log_to_stderr(logging.WARNING)
    if file is not None:
        if address is not None or attach:
            raise InvalidInput("--file takes no address, text or --attach")
        settings = require_config(config)
        succeeded = await send_file(settings, open_record_file(file, encoding, ("to", "text")), key, options, command)
    elif address is None or (text is None and not attach):
        raise InvalidInput("pass an address and a text, as in `sendledger send tg:12345 Hello`, or --file")
    else:
        options["key"] = key
        options["attachments"] = parse_attachments(attach)
        succeeded = await send_one(require_config(config), address, read_text(text or ""), options, command)
    if not succeeded:
        raise typer.Exit(EXIT_FAILED)


def parse_attachments(sources: list[str] | None) -> list[str | Path]:
    return [source if "://" in source else Path(source) for source in sources or ()]


def read_text(text: str) -> str:
    if text != STDIN:
        return text
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise InvalidInput(f"the text on stdin is over the limit of {MAX_TEXT_BYTES // MIB} MiB")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the text on stdin is not UTF-8, at byte {error.start}") from None
