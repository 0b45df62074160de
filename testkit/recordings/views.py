"""What the reader of a conversation sees, once every edit, delete and correction is applied."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import msgspec

from ...domain.content import Button
from ...domain.inbound.questions import format_question_tag
from ...domain.outbound.events import BatchRendered
from ...domain.outbound.state import Outbound
from ...messages.inbound.corrections import CORRECTION_TAG
from .ledger import Stream


class View(NamedTuple):
    text: str
    markup: str = ""
    buttons: tuple[Button, ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    """The name of each file, and its digest or URL."""
    extras: tuple[str, ...] = ()

    def format(self, *, is_detailed: bool) -> str:
        """`is_detailed` adds what a reader does not see directly: markup, buttons' values and files' digests."""
        buttons = [_format_button(button, is_detailed=is_detailed) for button in self.buttons]
        files = [f"(file {name} {source})" if is_detailed else f"(file {name})" for name, source in self.files]
        extras = [f"({extra})" for extra in self.extras]
        return " ".join(filter(None, [self.markup if is_detailed else self.text, *buttons, *files, *extras]))


def _format_button(button: Button, *, is_detailed: bool) -> str:
    target = button.url or button.value
    return f"[{button.label} = {target}]" if is_detailed and target else f"[{button.label}]"


class ShownMessage(NamedTuple):
    original: Outbound
    view: View


def get_question_code(message: Outbound) -> str | None:
    prefix = format_question_tag("")
    return next((tag.removeprefix(prefix) for tag in message.intent.tags if tag.startswith(prefix)), None)


def is_shown(message: Outbound) -> bool:
    """A message that is scheduled, queued or held counts, because its handler has done its part."""
    return message.has_content and message.status not in ("failed", "cancelled")


def list_shown_messages(streams: Iterable[Stream]) -> list[ShownMessage]:
    """`streams` are one conversation's outbound messages, in order."""
    shown: dict[str, ShownMessage] = {}
    replaced_ids: dict[str, str] = {}
    for stream in streams:
        if not is_shown(state := stream.after) or _is_working_reaction(state):
            continue
        intent, id = state.intent, state.id
        if intent.reaction is not None:
            subject = intent.reacted_message_id or intent.target_parts[0].platform_id
            id = f"{subject}:{intent.reaction.emoji}"
        elif intent.target_message_id is not None:
            id = replaced_ids.get(intent.target_message_id, intent.target_message_id)
        elif CORRECTION_TAG in intent.tags:
            id = replaced_ids[state.id] = intent.key.partition(":")[0]
        previous = shown.get(id)
        if intent.action in ("delete", "remove_reaction"):
            if shown.pop(id, None) is None and intent.action == "delete":
                shown[id] = ShownMessage(state, View("", extras=("deletes an earlier message",)))
        elif previous is None:
            shown[id] = ShownMessage(state, _build_view(stream))
        elif intent.key != f"{id}:closed":  # The engine removes the buttons of a closed question.
            view = _build_view(stream)
            shown[id] = previous._replace(view=view._replace(files=view.files or previous.view.files))
    return list(shown.values())


def _is_working_reaction(message: Outbound) -> bool:
    """It lasts only while its handler runs."""
    intent = message.intent
    return intent.reaction is not None and (intent.key or "").startswith(f"{intent.cause}:working:")


def _build_view(stream: Stream) -> View:
    state: Outbound = stream.after
    intent, body = state.intent, state.intent.body
    if intent.reaction is not None:
        return View("", extras=(f"reaction {intent.reaction.emoji}",))
    # The batch has the rewrites of `before_send` hooks, and no fallback that a platform's rejection caused.
    batch = next((event.units for event in reversed(stream.events) if isinstance(event, BatchRendered)), None)
    units = [unit for unit in batch or () if unit.text and unit.action != "delete"]
    if batch is not None and any(unit.is_idempotent and unit.action == "send" for unit in batch):
        units = [unit for unit in units if not (unit.is_idempotent and unit.action == "send")]  # Placeholders.
    text = "\n".join(unit.text if unit.plain is None else unit.plain for unit in units) if units else body.text
    markup = "\n".join(unit.text for unit in units) if units else body.text
    buttons = tuple(chain.from_iterable(body.buttons))
    if (code := get_question_code(state)) is not None:
        # A question that a rerun asks again has another code.
        text, markup = text.replace(code, "CODE"), markup.replace(code, "CODE")
        buttons = tuple(Button(button.label) for button in buttons)
    extras = []
    if body.poll is not None:
        extras.append(f"poll {msgspec.json.encode(body.poll).decode()}")
    if body.native is not None:
        extras.append(f"native {msgspec.json.encode(body.native, order='sorted').decode()}")
    if body.visible_to is not None:
        extras.append(f"visible only to {body.visible_to}")
    files = tuple((file.name, file.url or (file.digest or "")[:12]) for file in body.attachments)
    return View(text, markup, buttons, files, tuple(extras))
