"""Converts a step's result to JSON and back. Only the caller's declared type decides what is constructed."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from ...domain.errors import InvalidInput
from ...domain.limits import MAX_STEP_RESULT_BYTES, MIB

IDEMPOTENCY_KEY_PARAMETER = "idempotency_key"
_JSON_TYPES = (dict, list, tuple, str, int, float, bool, type(None))


class FunctionInfo(NamedTuple):
    takes_idempotency_key: bool
    return_type: Any


_infos_by_function: WeakKeyDictionary[FunctionType, FunctionInfo] = WeakKeyDictionary()


def inspect_function(function: Callable[..., Any]) -> FunctionInfo:
    """Cached for functions and methods, because reading a signature takes a tenth of a step's CPU time."""
    if not isinstance(key := getattr(function, "__func__", function), FunctionType):
        return _read_signature(function)
    return _infos_by_function.get(key) or _infos_by_function.setdefault(key, _read_signature(function))


def _read_signature(function: Callable[..., Any]) -> FunctionInfo:
    try:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    except ValueError, TypeError:  # Some built-in functions have no signature.
        return FunctionInfo(False, Any)
    return_type = signature.return_annotation
    if isinstance(return_type, str):
        with suppress(NameError):
            return_type = inspect.signature(function, eval_str=True).return_annotation
    is_usable = return_type is not signature.empty and _is_supported(return_type)
    return FunctionInfo(IDEMPOTENCY_KEY_PARAMETER in signature.parameters, return_type if is_usable else Any)


def check_result_type(result_type: Any) -> Any:
    if not _is_supported(result_type):
        raise InvalidInput(f"result_type must be a type that msgspec can decode, got {result_type!r}")
    return result_type


def encode_result(result: object) -> tuple[str, str | None]:
    """Return `result` as JSON, and the name of its type unless JSON has that. Raises `ValueError` or `TypeError`."""
    data = _result_encoder.encode(result)
    if len(data) > MAX_STEP_RESULT_BYTES:
        raise ValueError(f"its result is {len(data):,} bytes of JSON, over {MAX_STEP_RESULT_BYTES // MIB} MiB")
    return data.decode(), None if isinstance(result, _JSON_TYPES) else type(result).__name__


def decode_result(name: str, data: str, type_name: str | None, result_type: Any) -> Any:
    if result_type is Any and type_name is not None:
        raise InvalidInput(f"the step {name!r} returned a {type_name}: annotate its function, or pass result_type")
    try:
        return _get_decoder(result_type).decode(data)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the recorded result of the step {name!r} is not a {result_type!r}: {error}") from None


def compute_arguments_digest(arguments: tuple[object, ...]) -> str:
    """An argument that is not data, such as a client, counts only by its type."""
    try:
        data = _argument_encoder.encode(arguments)
    except TypeError, ValueError, RecursionError:
        return ""
    return blake2b(data, digest_size=8).hexdigest()


def _is_supported(result_type: Any) -> bool:
    try:
        _get_decoder(result_type)
    except TypeError, NameError:
        return False
    return not isinstance(result_type, str)


@lru_cache(maxsize=1024)
def _get_decoder(result_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(result_type, dec_hook=_decode_model)


def _encode_model(value: Any) -> object:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"a value of type {type(value).__name__} cannot be stored as JSON")
    return value.model_dump(mode="json", by_alias=True)


def _decode_model(model_type: Any, value: object) -> object:
    if not hasattr(model_type, "model_validate_json"):
        raise TypeError(f"{model_type!r} cannot be constructed from JSON")
    return model_type.model_validate_json(msgspec.json.encode(value))


def _encode_argument(value: object) -> object:
    return _encode_model(value) if hasattr(value, "model_dump") else type(value).__name__


_result_encoder = msgspec.json.Encoder(enc_hook=_encode_model)
_argument_encoder = msgspec.json.Encoder(enc_hook=_encode_argument, order="deterministic")
