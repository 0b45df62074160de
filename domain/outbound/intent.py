"""The intent: an outbound message as the caller requested it, before rendering."""

from msgspec import field, json

from ..batch import Atomicity
from ..content import Body, Reaction
from ..ids import derive_id
from ..origin import Origin
from ..receipt import Action, ReceiptPart
from ..relation import Followup, Relation, RelationKind, Reply
from ..target import Target
from ..value import Value

ANY_HOOK = "*"
"""Format 1 recorded only that a producer had hooks. Every worker that has a hook satisfies this name."""


def format_reaction_tag(channel: str, target: Target, subject_id: str) -> str:
    """Return the tag of all reactions to `subject_id`, which is a platform id or the id of a message."""
    return f"reaction:{derive_id(channel, target.id, subject_id)}"


class Intent(Value, frozen=True):
    channel: str
    conversation: str
    """The target in the channel's canonical format. Messages of one conversation are sent in order."""
    target: Target
    body: Body
    expire_after: float
    key: str | None = None
    relation: Relation | None = None
    origin: Origin | None = None
    tags: tuple[str, ...] = ()
    send_at: float | None = None
    atomicity: Atomicity = "all_or_retry_remaining"
    action: Action = "send"
    target_message_id: str | None = field(default=None, name="subject")
    """The id of the message to edit or delete."""
    target_parts: tuple[ReceiptPart, ...] = field(default=(), name="subject_parts")
    """The receipt of the message to edit or delete, if that was sent without durability and is not in the ledger."""
    session: str | None = None
    """The session key, if it differs from the conversation's."""
    required_hooks: tuple[str, ...] = ()
    """The sorted names of its producer's hooks. Only a worker that has all of them may process the message."""
    reaction: Reaction | None = None
    """What to add to or remove from `reacted_message_id`, or else from the one part in `target_parts`."""
    reacted_message_id: str | None = None
    removal_id: str | None = None
    """For a working reaction: the message that removes it. It is not added once that has run."""

    @property
    def address(self) -> str:
        return f"{self.channel}:{self.conversation}"

    @property
    def session_key(self) -> str:
        return self.session or (self.relation.session if isinstance(self.relation, Followup) else self.address)

    @property
    def relation_kind(self) -> RelationKind:
        return "system" if self.relation is None else self.relation.kind

    @property
    def cause(self) -> str | None:
        """The id of the message that this one revises, answers or follows."""
        if self.target_message_id is not None:
            return self.target_message_id
        if isinstance(self.relation, Reply):
            return self.relation.inbound
        return self.relation.previous if isinstance(self.relation, Followup) else None

    def describe_reaction(self) -> str | None:
        if self.reaction is None:
            return None
        return f"{'Adds' if self.action == 'add_reaction' else 'Removes'} the reaction {self.reaction.emoji}"

    def has_same_content(self, other: Intent) -> bool:
        if self.reaction is not None:
            return (self.action, self.reaction, self.tags) == (other.action, other.reaction, other.tags)
        # The JSON comparison treats a list and a tuple as equal.
        content, other_content = ((intent.body, intent.action, intent.target_message_id) for intent in (self, other))
        return content == other_content or json.decode(json.encode(content)) == json.decode(json.encode(other_content))
