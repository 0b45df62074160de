"""Keeps the internal constructor arguments out of the public classes that users only receive."""

from typing import Protocol


class EngineCreated:
    """A subclass defines `_initialize`, which returns `self`, and is created by `create_instance`."""

    def __init__(self) -> None:
        raise TypeError(f"cannot create {type(self).__name__!r} instances: only sendledger creates them")


class _Initializable[**Parameters, Instance](Protocol):
    def _initialize(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Instance: ...


def create_instance[**Parameters, Instance](
    cls: type[_Initializable[Parameters, Instance]], *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Instance:
    return object.__new__(cls)._initialize(*args, **kwargs)
