"""The base class of the readers, each of which translates one SDK's events."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...domain.errors import IncompleteStream
from .output import StreamOutput


class EventReader(ABC):
    final_event: ClassVar[str]
    """The name of the event that ends a response, for the error message."""

    def __init__(self, output: StreamOutput) -> None:
        self.output = output
        self.is_complete = False

    @abstractmethod
    async def read_event(self, event: Any) -> None:
        """Write the event's text or tool activity to the output. Events that have neither are ignored."""

    def check_complete(self) -> None:
        if not self.is_complete:
            raise IncompleteStream(f"the stream ended without {self.final_event}")
