"""The contents of a journal's slot: the identity of one call, and its result once it has one."""

import msgspec

from ...domain.failure import Failure
from ...domain.live.events import PreviewStarted
from ...domain.outbound.events import AttemptStarted
from ...domain.receipt import ReceiptPart

type JournaledCall = AttemptStarted | PreviewStarted
type CallResult = Failure | tuple[ReceiptPart, ...]
type CallKey = tuple[str, str, int, float, str]


class CallRecord(msgspec.Struct, array_like=True, frozen=True):
    key: CallKey
    result: CallResult | None = None
    """None means that the request has not been written. A written call without a result has no record."""


def create_call_key(message_id: str, call: JournaledCall) -> CallKey:
    """The number alone is not unique, because a start that was not committed leaves its number to the next call."""
    worker_id = call.worker if isinstance(call, AttemptStarted) else ""
    return message_id, worker_id, call.number, call.monotonic_time, call.boot_id


encode_record = msgspec.json.Encoder().encode
_DECODER = msgspec.json.Decoder(CallRecord)


def decode_records(payloads: dict[int, bytes]) -> dict[int, CallRecord]:
    """Return the records by slot index, without those that an adapter's invalid receipt makes undecodable."""
    records = {}
    for index, payload in payloads.items():
        try:
            records[index] = _DECODER.decode(payload)
        except msgspec.MsgspecError:
            continue
    return records
