"""Walk the public signatures, starting from `sendledger.__all__`."""

import inspect
import re
import subprocess
import sys
from annotationlib import get_annotations
from typing import Annotated, Literal, TypeAliasType, TypeVar, get_args, get_origin

import pytest

import sendledger
from sendledger.messages.construction import EngineCreated

PUBLIC = {name: getattr(sendledger, name) for name in sendledger.__all__}
OPAQUE_NAMES = {
    # Stored records, whose fields follow the stored format.
    *("Batch", "ChannelState", "Event", "Inbound", "Live", "Outbound", "Paused", "PausedByOperator", "Tombstone"),
    # Their members are for the authors of adapters, who import `sendledger.adapters`.
    *("Adapter", "Incoming"),
    # Users only pass these on.
    *("Application", "AsgiApplication", "Draft"),
}
CHOICE_NAMES = {"action", "direction", "durability", "format", "kind", "mode", "outcome", "phase", "relation", "status"}


def is_own(value):
    return getattr(value, "__module__", "").split(".")[0] == "sendledger"


def iter_functions(name, value):
    """Yield each public function, method and property of `value`, with its qualified name."""
    if inspect.isfunction(value):
        yield name, value
    elif inspect.isclass(value):
        for attribute in dir(value):
            member = inspect.getattr_static(value, attribute)
            function = getattr(member, "fget", getattr(member, "__func__", member))
            is_public = attribute == "__init__" or not attribute.startswith("_")
            if is_public and inspect.isfunction(function) and is_own(function):
                yield f"{name}.{attribute}", function


def iter_annotations():
    """Yield the qualified name and the type of each public parameter, result, attribute and alias."""
    for name, value in PUBLIC.items():
        if name in OPAQUE_NAMES:
            continue
        if isinstance(value, TypeAliasType):
            yield name, value.__value__
        owners = [(name, base) for base in getattr(value, "__mro__", ()) if is_own(base)]
        for owner_name, owner in (*owners, *iter_functions(name, value)):
            for field, annotation in get_annotations(inspect.unwrap(owner)).items():
                if not field.startswith("_"):
                    yield f"{owner_name}.{field}", annotation


def iter_types(annotation):
    """Yield the classes and aliases that `annotation` names."""
    if isinstance(annotation, list | tuple):
        for item in annotation:
            yield from iter_types(item)
    elif isinstance(annotation, TypeVar):
        yield from iter_types(annotation.__bound__)
    elif (origin := get_origin(annotation)) is None:
        yield annotation
    elif origin is not Literal:
        yield from iter_types(get_args(annotation)[:1] if origin is Annotated else (origin, *get_args(annotation)))


def test_every_type_in_a_public_signature_is_exported():
    used = {type_: name for name, annotation in iter_annotations() for type_ in iter_types(annotation) if is_own(type_)}
    assert {sendledger.Sender, sendledger.EditOptions, sendledger.Summary, sendledger.UserHandler} <= used.keys()
    assert {type_: name for type_, name in used.items() if type_ not in PUBLIC.values()} == {}


def test_no_status_or_mode_is_a_plain_string():
    choices = {name: value for name, value in iter_annotations() if name.rpartition(".")[2] in CHOICE_NAMES}
    assert {"Summary.status", "Filters.outcome", "Messages.live.mode"} <= choices.keys()
    assert [name for name, annotation in choices.items() if str in iter_types(annotation)] == []


def test_every_exception_that_a_public_docstring_names_is_exported():
    documented = [*PUBLIC.values(), *(function for item in PUBLIC.items() for _, function in iter_functions(*item))]
    names = {name for value in documented for name in re.findall(r"`(\w+)`", value.__doc__ or "")}
    errors = [sendledger.SendledgerError]
    for error in errors:
        errors += error.__subclasses__()
    named_errors = names & {error.__name__ for error in errors}
    assert {"DeliveryFailed", "PlatformError"} <= named_errors <= PUBLIC.keys()


def test_public_classes_and_functions_have_docstrings():
    documented = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
    for name in PUBLIC.keys() - OPAQUE_NAMES:
        documented |= iter_functions(name, PUBLIC[name])
    assert sorted(name for name, value in documented.items() if not (value.__doc__ or "__init__" in name)) == []


@pytest.mark.parametrize("cls", EngineCreated.__subclasses__(), ids=lambda cls: cls.__name__)
def test_a_class_that_users_only_receive_has_no_public_constructor(cls):
    assert not inspect.signature(cls).parameters
    with pytest.raises(TypeError, match=f"cannot create '{cls.__name__}' instances"):
        cls()


def test_importing_the_package_does_not_load_the_engine():
    code = "import sys; from sendledger import Sender; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "sendledger.domain.message" in modules
    assert {"aiohttp", "sqlalchemy", "sendledger.adapters", "sendledger.messages"}.isdisjoint(modules)
