"""Hypothesis strategies for the domain types. `values` covers any stored type, and the rest build realistic values."""

from typing import Any, get_args

from hypothesis import strategies as st
from msgspec import inspect

from ..domain.batch import Atomicity, Unit
from ..domain.capabilities import Capabilities
from ..domain.content import Attachment, Body, Button, Poll
from ..domain.event import Event
from ..domain.event_registry import EVENT_TYPES
from ..domain.failure import Failure, FailureKind
from ..domain.options import ChannelOptions
from ..domain.origin import FailureCode, Origin, gateway_failure
from ..domain.outbound.intent import Intent
from ..domain.receipt import ReceiptPart
from ..domain.relation import Broadcast, Followup, Relation, Reply, System, SystemReason
from ..domain.target import Target, TargetKind

texts = st.text(max_size=20)
names = st.text("abcXYZ019-_é", min_size=1, max_size=6)

_integers = st.integers(-(1 << 63), (1 << 63) - 1)
_floats = st.floats(allow_nan=False, allow_infinity=False)
json_values: st.SearchStrategy[Any] = st.recursive(
    st.none() | st.booleans() | _integers | _floats | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)

_SCALARS: dict[type[inspect.Type], st.SearchStrategy[Any]] = {
    inspect.AnyType: json_values,
    inspect.NoneType: st.none(),
    inspect.BoolType: st.booleans(),
    inspect.IntType: _integers,
    inspect.FloatType: _floats,
    inspect.StrType: texts,
    inspect.BytesType: st.binary(max_size=20),
}


def values[T](kind: type[T]) -> st.SearchStrategy[T]:
    """Return a strategy for any `kind` that its field types allow, whether or not it is a meaningful value."""
    return _create_strategy(inspect.type_info(kind))


def _create_strategy(info: inspect.Type) -> st.SearchStrategy[Any]:
    match info:
        case inspect.StructType(cls, fields) | inspect.NamedTupleType(cls, fields):
            required = {field.name: _create_strategy(field.type) for field in fields if field.required}
            optional = {field.name: _create_strategy(field.type) for field in fields if not field.required}
            return st.fixed_dictionaries(required, optional=optional).map(lambda arguments: cls(**arguments))
        case inspect.UnionType(types):
            return st.one_of([_create_strategy(member) for member in types])
        case inspect.LiteralType(choices):
            return st.sampled_from(choices)
        case inspect.VarTupleType(item):
            return st.lists(_create_strategy(item), max_size=2).map(tuple)
        case inspect.ListType(item):
            return st.lists(_create_strategy(item), max_size=2)
        case inspect.TupleType(items):
            return st.tuples(*map(_create_strategy, items))
        case inspect.DictType(key, value):
            return st.dictionaries(_create_strategy(key), _create_strategy(value), max_size=2)
    return _SCALARS[type(info)]


def events(aggregate: str = "") -> st.SearchStrategy[Event]:
    """Return a strategy for events of every stored type, or only those of one `aggregate`, such as "outbound"."""
    return st.one_of([values(kind) for topic, kind in sorted(EVENT_TYPES.items()) if topic.startswith(aggregate)])


def _sample_literal(alias: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(get_args(alias.__value__))


targets = st.builds(Target, _sample_literal(TargetKind), names, st.none() | names)
relations: st.SearchStrategy[Relation] = st.one_of(
    st.builds(Reply, names, st.none() | names),
    st.builds(Followup, names, st.none() | names),
    st.builds(Broadcast, texts),
    st.builds(System, _sample_literal(SystemReason)),
)
origins = st.builds(gateway_failure, _sample_literal(FailureCode)) | st.builds(
    Origin, st.sampled_from(["user", "external_bot", "platform", "unknown"])
)
attachments = st.builds(Attachment, st.just("image"), names, url=names.map("https://example.com/{}".format))
buttons = st.builds(Button, names, st.none() | names)
polls = st.builds(Poll, names, st.tuples(names, names), st.booleans())
bodies = st.builds(
    Body,
    texts,
    plain=st.booleans(),
    attachments=st.just(()) | st.tuples(attachments),
    buttons=st.just(()) | st.tuples(st.tuples(buttons)),
    poll=st.none() | polls,
    silent=st.booleans(),
)
units = st.builds(Unit, st.sampled_from(["text", "media", "card"]), names, required=st.booleans())
receipt_parts = st.builds(ReceiptPart, st.none() | names, st.none() | names)
failures = st.builds(
    Failure,
    _sample_literal(FailureKind),
    names,
    not_posted=st.booleans(),
    retry_after=st.sampled_from([None, 0.5, 30.0]),
    outage=st.booleans(),
    new_target=st.none() | targets,
)
capabilities = st.builds(
    Capabilities,
    text_limit=st.sampled_from([20, 4096]),
    idempotency_window=st.sampled_from([0.0, 120.0, float("inf")]),
    reconcile=st.booleans(),
)
channel_options = st.builds(
    ChannelOptions,
    on_unknown=st.sampled_from(["hold", "resend"]),
    max_attempts=st.integers(1, 5),
    max_checks=st.integers(1, 2),
    max_resends=st.integers(1, 2),
)


@st.composite
def intents(draw: st.DrawFn) -> Intent:
    """Return a strategy for send intents. A scheduled one has `send_at=60`."""
    target = draw(targets)
    return Intent(
        draw(names),
        target.id,
        target,
        draw(bodies),
        expire_after=draw(st.sampled_from([86400.0, 600.0])),
        key=draw(st.none() | names),
        relation=draw(st.none() | relations),
        origin=draw(st.none() | origins),
        tags=tuple(draw(st.lists(names, max_size=2, unique=True))),
        send_at=draw(st.sampled_from([None, None, 60.0])),
        atomicity=draw(_sample_literal(Atomicity)),
    )
