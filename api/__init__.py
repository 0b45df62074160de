"""sendledger makes chat messages survive crashes."""

# Every import is lazy, so that the command line's entry point and the pytest plugin load no dependency.
lazy from .adapters import Adapter, PlatformError
lazy from .adapters.callback import PlatformIds
lazy from .adapters.markdown import escape, mention
lazy from .domain.batch import Atomicity, Batch
lazy from .domain.channel import ChannelState, Paused, PausedByOperator
lazy from .domain.content import Attachment, AttachmentKind, Body, Button, ButtonRows, Poll
lazy from .domain.errors import (
    IllegalMove,
    IncompatibleStore,
    IncompleteStream,
    InvalidConfig,
    InvalidInput,
    InvalidMessage,
    KeyReused,
    MessageErased,
    NotFound,
    NotRunning,
    QuestionChanged,
    SendledgerError,
    StepError,
    StoreError,
    StoreUnavailable,
    UnreadableStream,
    WriteUncertain,
)
lazy from .domain.event import Event
lazy from .domain.failure import EngineFailureCode, Failure, FailureKind
lazy from .domain.inbound.events import DropReason
lazy from .domain.inbound.incoming import Incoming, IncomingKind
lazy from .domain.inbound.state import Inbound, InboundEnvelope
lazy from .domain.inbound.transitions import InboundStatus
lazy from .domain.live.state import Live
lazy from .domain.live.transitions import LivePhase
lazy from .domain.message import Direction, Message, Sender
lazy from .domain.options import AckPolicy, LiveMode
lazy from .domain.origin import FailureCode, Origin, gateway_failure
lazy from .domain.outbound.result import Outcome, SendResult
lazy from .domain.outbound.state import Outbound
lazy from .domain.outbound.transitions import Status
lazy from .domain.outcomes import InboundOutcome, OutboundOutcome
lazy from .domain.public_positions import UnknownPosition
lazy from .domain.receipt import Action, Receipt, ReceiptPart, UnitKind
lazy from .domain.relation import Broadcast, Followup, Relation, RelationKind, Reply, System, SystemReason
lazy from .domain.search_filters import Filters, ListedRelation, ListedStatus, ReportedOutcome, TimeValue
lazy from .domain.target import Target, TargetKind
lazy from .domain.tombstone import Reason, Tombstone
lazy from .messages import Messages
lazy from .messages.admin.attempts import Attempt
lazy from .messages.admin.bulk_commands import BulkResult
lazy from .messages.admin.erasure_policy import PruneCount, UnresolvedStatus
lazy from .messages.admin.event_labels import Tone
lazy from .messages.admin.export import Format
lazy from .messages.admin.health import ChannelHealth, ChannelProblem
lazy from .messages.admin.queries import FeedEntry
lazy from .messages.admin.reports import Grouping, Report, ReportRow
lazy from .messages.admin.revisions import Revision
lazy from .messages.admin.state import State
lazy from .messages.admin.timeline import AnyMessage, HistoryEntry, Step, Timeline
lazy from .messages.admin.transcripts import SentReply
lazy from .messages.asgi import Application, AsgiApplication
lazy from .messages.attachments import Attachable, File
lazy from .messages.bridge import (
    Bridge,
    BridgeDelivery,
    BridgeResult,
    DeliverCallback,
    DeliveryFailed,
    DeliveryStatus,
    Payload,
    Turn,
    TurnHandler,
)
lazy from .messages.broadcast import BroadcastProgress, Recipient
lazy from .messages.inbound.context import ReceiveContext
lazy from .messages.inbound.handlers import Middleware, UserHandler
lazy from .messages.inbound.message import InboundMessage, IncomingFile
lazy from .messages.inbound.questions import Answer, Approval, People
lazy from .messages.inbound.steps import NOT_RUN, ExceptionTypes, StepOptions
lazy from .messages.live.message import LiveMessage
lazy from .messages.lookup import MessageRef
lazy from .messages.options import (
    BroadcastOptions,
    Buttons,
    ClickEditOptions,
    EditOptions,
    FinalOptions,
    LiveOptions,
    LiveReplyOptions,
    PostOptions,
    ReplyOptions,
    SendOptions,
    TextOptions,
)
lazy from .messages.send_context import SendContext
lazy from .messages.streams.consumer import Stream
lazy from .messages.streams.output import Progress
lazy from .messages.validation import Draft, Durability
lazy from .projections.message_index import Summary
lazy from .replay.hooks import AfterSend, BeforeSend, Rewrite
lazy from .replay.inbound.ingestion import Route, RoutingDecision
lazy from .replay.inbound.listener import ListenerHealth
lazy from .store.maintenance.problems import Problem, ProblemKind, Verification
lazy from .store.maintenance.rebuild import ProgressCallback

__all__ = [
    "NOT_RUN",
    "AckPolicy",
    "Action",
    "Adapter",
    "AfterSend",
    "Answer",
    "AnyMessage",
    "Application",
    "Approval",
    "AsgiApplication",
    "Atomicity",
    "Attachable",
    "Attachment",
    "AttachmentKind",
    "Attempt",
    "Batch",
    "BeforeSend",
    "Body",
    "Bridge",
    "BridgeDelivery",
    "BridgeResult",
    "Broadcast",
    "BroadcastOptions",
    "BroadcastProgress",
    "BulkResult",
    "Button",
    "ButtonRows",
    "Buttons",
    "ChannelHealth",
    "ChannelProblem",
    "ChannelState",
    "ClickEditOptions",
    "DeliverCallback",
    "DeliveryFailed",
    "DeliveryStatus",
    "Direction",
    "Draft",
    "DropReason",
    "Durability",
    "EditOptions",
    "EngineFailureCode",
    "Event",
    "ExceptionTypes",
    "Failure",
    "FailureCode",
    "FailureKind",
    "FeedEntry",
    "File",
    "Filters",
    "FinalOptions",
    "Followup",
    "Format",
    "Grouping",
    "HistoryEntry",
    "IllegalMove",
    "Inbound",
    "InboundEnvelope",
    "InboundMessage",
    "InboundOutcome",
    "InboundStatus",
    "Incoming",
    "IncomingFile",
    "IncomingKind",
    "IncompatibleStore",
    "IncompleteStream",
    "InvalidConfig",
    "InvalidInput",
    "InvalidMessage",
    "KeyReused",
    "ListedRelation",
    "ListedStatus",
    "ListenerHealth",
    "Live",
    "LiveMessage",
    "LiveMode",
    "LiveOptions",
    "LivePhase",
    "LiveReplyOptions",
    "Message",
    "MessageErased",
    "MessageRef",
    "Messages",
    "Middleware",
    "NotFound",
    "NotRunning",
    "Origin",
    "Outbound",
    "OutboundOutcome",
    "Outcome",
    "Paused",
    "PausedByOperator",
    "Payload",
    "People",
    "PlatformError",
    "PlatformIds",
    "Poll",
    "PostOptions",
    "Problem",
    "ProblemKind",
    "Progress",
    "ProgressCallback",
    "PruneCount",
    "QuestionChanged",
    "Reason",
    "Receipt",
    "ReceiptPart",
    "ReceiveContext",
    "Recipient",
    "Relation",
    "RelationKind",
    "Reply",
    "ReplyOptions",
    "Report",
    "ReportRow",
    "ReportedOutcome",
    "Revision",
    "Rewrite",
    "Route",
    "RoutingDecision",
    "SendContext",
    "SendOptions",
    "SendResult",
    "Sender",
    "SendledgerError",
    "SentReply",
    "State",
    "Status",
    "Step",
    "StepError",
    "StepOptions",
    "StoreError",
    "StoreUnavailable",
    "Stream",
    "Summary",
    "System",
    "SystemReason",
    "Target",
    "TargetKind",
    "TextOptions",
    "TimeValue",
    "Timeline",
    "Tombstone",
    "Tone",
    "Turn",
    "TurnHandler",
    "UnitKind",
    "UnknownPosition",
    "UnreadableStream",
    "UnresolvedStatus",
    "UserHandler",
    "Verification",
    "WriteUncertain",
    "escape",
    "gateway_failure",
    "mention",
]
