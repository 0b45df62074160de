"""Loads the messages of a listing, and the part of a conversation that surrounds a position."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...domain.content import Body
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...messages.admin.queries import Summary
from ...messages.admin.revisions import Revision
from .service import ConsoleService


class Row(NamedTuple):
    summary: Summary
    state: Outbound | Inbound | None
    """None for a message that is erased or unreadable."""
    revision: Revision | None

    @property
    def body(self) -> Body:
        """The current content. For a deleted message, the original."""
        original = Body() if self.state is None else self.state.message.body
        if self.revision is None or self.revision.action != "edit":
            return original
        return replace(self.revision.body, attachments=self.revision.body.attachments or original.attachments)


class ConversationWindow(NamedTuple):
    rows: list[Row]
    """Oldest first."""
    has_earlier: bool
    has_later: bool


async def load_rows(service: ConsoleService, summaries: Sequence[Summary]) -> list[Row]:
    states = await service.state.find_many([summary.id for summary in summaries])
    revisions = await service.state.get_current_revisions(states.values())
    return [Row(summary, states.get(summary.id), revisions.get(summary.id)) for summary in summaries]


async def load_window(
    service: ConsoleService, address: str, position: int | None, earlier_count: int, later_count: int
) -> ConversationWindow:
    """Load `earlier_count` messages before `position`, and `later_count` from it on. None is after the last message."""
    state = service.state
    earlier = await state.list(to=address, before=position, newest_first=True, limit=earlier_count + 1)
    later = [] if position is None else await state.list(to=address, after=max(position - 1, 0), limit=later_count + 1)
    rows = await load_rows(service, earlier[:earlier_count][::-1] + later[:later_count])
    return ConversationWindow(rows, len(earlier) > earlier_count, len(later) > later_count)
