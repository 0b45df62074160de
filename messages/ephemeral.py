"""Routes a message with `visible_to`, so that only that user can see it."""

from msgspec.structs import replace

from ..adapters import Adapter
from ..domain.errors import InvalidMessage
from ..domain.outbound.intent import Intent
from ..domain.relation import Followup, Reply


def route_ephemeral(intent: Intent, user_id: str, adapter: Adapter) -> Intent:
    """Return `intent` as an ephemeral message, or as an ordinary one in the direct chat with `user_id`."""
    direct_target, target = adapter.get_direct_target(user_id), intent.target
    if target.kind == "direct" and target.id in (user_id, direct_target and direct_target.id):
        return intent
    if adapter.capabilities.ephemeral:
        if intent.body.anchored:
            raise InvalidMessage("an ephemeral message cannot be edited, so it cannot have anchored=True")
        return replace(intent, body=replace(intent.body, visible_to=user_id))
    if direct_target is None:
        raise InvalidMessage(
            f"the channel {intent.channel!r} cannot show a message only to {user_id!r}: "
            "it has no ephemeral messages, and a user id does not address a direct chat"
        )
    # A reply token, a thread or a followup's session would lead back to the group.
    relation = intent.relation
    if isinstance(relation, Reply | Followup):
        relation = Reply(inbound=relation.inbound) if isinstance(relation, Reply) else None
    return replace(intent, conversation=adapter.format_target(direct_target), target=direct_target, relation=relation)
