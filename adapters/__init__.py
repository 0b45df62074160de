"""The adapter interface, and the types that an adapter author imports."""

from ..domain.actions import Check
from ..domain.batch import Unit
from ..domain.capabilities import Capabilities, Guarantee, Rate, TextUnit
from ..domain.content import Attachment, AttachmentKind, Body, Button, ButtonRows, Command, Poll, Reaction
from ..domain.errors import InvalidConfig, InvalidMessage
from ..domain.failure import Failure, FailureKind
from ..domain.inbound.incoming import Incoming, IncomingKind
from ..domain.message import Sender
from ..domain.options import (
    AckPolicy,
    AckReason,
    AdapterOptions,
    ChannelOptions,
    DispatchMode,
    LiveMode,
    OnUnknown,
    SessionScope,
)
from ..domain.origin import Origin, gateway_failure, is_failure_echo
from ..domain.outbound.delivery_reports import Report
from ..domain.outbound.intent import Intent
from ..domain.receipt import Action, Receipt, ReceiptPart, UnitKind, Verdict
from ..domain.relation import Reply
from ..domain.target import Target, TargetKind
from ..domain.value import Json
from .base import Adapter, Posted
from .call import Call, Claims, PlatformError, refused
from .callback import PlatformIds
from .markdown import Dialect
from .native_stream import CancelReason, Frame, NativeStream
from .receiver import Inbox, Receiver, WebhookRequest, WebhookResponse, same_secret
from .support.redaction import Secrets

# These load on first use, so that a channel without HTTP does not import aiohttp.
lazy from .http import Http, Response, Upload, base_url
lazy from .support.credentials import CredentialCipher
lazy from .transport.foreign_responses import BodyFormat, ErrorFormat, match_json_fields

__all__ = [
    "AckPolicy",
    "AckReason",
    "Action",
    "Adapter",
    "AdapterOptions",
    "Attachment",
    "AttachmentKind",
    "Body",
    "BodyFormat",
    "Button",
    "ButtonRows",
    "Call",
    "CancelReason",
    "Capabilities",
    "ChannelOptions",
    "Check",
    "Claims",
    "Command",
    "CredentialCipher",
    "Dialect",
    "DispatchMode",
    "ErrorFormat",
    "Failure",
    "FailureKind",
    "Frame",
    "Guarantee",
    "Http",
    "Inbox",
    "Incoming",
    "IncomingKind",
    "Intent",
    "InvalidConfig",
    "InvalidMessage",
    "Json",
    "LiveMode",
    "NativeStream",
    "OnUnknown",
    "Origin",
    "PlatformError",
    "PlatformIds",
    "Poll",
    "Posted",
    "Rate",
    "Reaction",
    "Receipt",
    "ReceiptPart",
    "Receiver",
    "Reply",
    "Report",
    "Response",
    "Secrets",
    "Sender",
    "SessionScope",
    "Target",
    "TargetKind",
    "TextUnit",
    "Unit",
    "UnitKind",
    "Upload",
    "Verdict",
    "WebhookRequest",
    "WebhookResponse",
    "base_url",
    "gateway_failure",
    "is_failure_echo",
    "match_json_fields",
    "refused",
    "same_secret",
]
