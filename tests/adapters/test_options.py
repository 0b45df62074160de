"""The static types of the adapters' options equal those that are validated at run time."""

import asyncio
from functools import partial
from inspect import Parameter, signature
from typing import Annotated, TypeAliasType, Union, Unpack, get_args, get_origin, get_type_hints

import pytest

from sendledger import InvalidConfig
from sendledger.adapters import AdapterOptions, Capabilities, ChannelOptions
from sendledger.adapters.callback import Callback
from sendledger.adapters.qa import QA, QAOptions
from sendledger.adapters.registry import list_adapter_types, load_adapter
from sendledger.domain.options import NonStringCollection
from sendledger.messages.config import create_adapter


def to_argument_type(annotation):
    """Return `annotation` without aliases and constraints, and with any collection in place of a tuple."""
    if isinstance(annotation, TypeAliasType):
        return to_argument_type(annotation.__value__)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return to_argument_type(arguments[0])
    if origin is tuple:
        return NonStringCollection[arguments[0]]
    return Union[*map(to_argument_type, arguments)] if origin is Union else annotation


def get_argument_types(cls):
    return {name: to_argument_type(annotation) for name, annotation in get_type_hints(cls).items()}


def test_adapter_options_mirror_channel_options():
    assert get_argument_types(AdapterOptions) == get_argument_types(ChannelOptions)
    assert not AdapterOptions.__required_keys__


def test_qa_options_mirror_channel_options_and_capabilities():
    actual = get_argument_types(QAOptions)
    del actual["secrets"]
    assert actual == get_argument_types(ChannelOptions) | get_argument_types(Capabilities)
    assert not QAOptions.__required_keys__


@pytest.mark.parametrize("adapter_class", [*map(load_adapter, list_adapter_types()), Callback])
def test_adapter_declares_typed_options(adapter_class):
    *_, parameter = signature(adapter_class.__init__).parameters.values()
    assert parameter.kind is Parameter.VAR_KEYWORD
    assert parameter.annotation == Unpack[QAOptions if adapter_class is QA else AdapterOptions]


def create_keys_view(items):
    return dict.fromkeys(items).keys()


def create_values_view(items):
    return dict(enumerate(items)).values()


@pytest.mark.parametrize("create_collection", [list, tuple, set, frozenset, create_keys_view, create_values_view])
def test_collection_option_accepts_what_its_type_declares(create_collection):
    assert QA(allow_users=create_collection([7])).options.allow_users == (7,)


@pytest.mark.parametrize("constructor", [QA, partial(Callback, asyncio.sleep)])
def test_one_string_is_rejected_as_secrets(constructor):
    with pytest.raises(InvalidConfig, match="secrets") as caught:
        constructor(secrets="hunter2")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"live": "partail"}, "'partail' - at `live`: did you mean 'partial'"),
        ({"ack": "manuel"}, "did you mean 'manual'"),
        ({"session_scope": "chat"}, "choose from conversation, sender$"),
        ({"on_unknown": "x"}, "choose from hold, resend$"),
        ({"on_unknown": {"reply": "x"}}, "choose from hold, resend$"),
        ({"on_unknown": {"x": "hold"}}, "choose from broadcast, default, followup, reply, system$"),
        ({"text_unit": "utf-8"}, "did you mean 'utf8'"),
        ({"echo": "of"}, "'echo'.*did you mean 'off'"),
        ({"type": "imessage", "service": "x"}, "'service'.*choose from auto, imessage, sms$"),
    ],
)
def test_invalid_mode_is_rejected_with_a_suggestion(settings, expected):
    with pytest.raises(InvalidConfig, match=expected):
        create_adapter("channel", {"type": "qa"} | settings)
