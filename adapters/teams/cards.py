"""Plans a card as a separate activity. Teams splits a post that has both text and a card, and rejects such an edit."""

from collections.abc import Sequence
from typing import override

from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.content import Body
from ...domain.live.state import Preview
from ..support.previews import PreviewRenderer


class CardPreviewRenderer(PreviewRenderer):
    @override
    def plan_final_edits(self, message_id: str, body: Body, previews: Sequence[Preview]) -> list[Unit]:
        return separate_card(super().plan_final_edits(message_id, body, previews))


def separate_card(units: list[Unit]) -> list[Unit]:
    """Move the buttons and the native payload to a last unit, if they cannot share the activity of their unit."""
    for index, unit in enumerate(units):
        has_native_card = (unit.native or {}).get("attachments")
        if unit.kind != "card" and (has_native_card or (unit.attachment and (unit.buttons or unit.native))):
            card = Unit("card", buttons=unit.buttons, native=unit.native)
            return [*units[:index], replace(unit, buttons=(), native=None), *units[index + 1 :], card]
    return units


def replace_card(units: list[Unit]) -> list[Unit]:
    """Return the `units` of an edit. Their card replaces the card that they delete, or else is a new activity."""
    separated = separate_card(units)
    deletion = next((unit for unit in units if unit.kind == "card" and unit.action == "delete"), None)
    if deletion is None or len(separated) == len(units):
        return separated
    *others, card = (unit for unit in separated if unit is not deletion)
    return [*others, replace(card, action="edit", target_part=deletion.target_part)]
