"""Reconciles an unknown outcome by finding the unit's marker in the room's history."""

from ...domain.receipt import ReceiptPart, Verdict
from ...domain.value import Json
from ..call import Call
from .api import Homeserver
from .requests import MARKER

CLOCK_SKEW_SECONDS = 600.0
"""The tolerated lead of the clock that bounds the search over the clock that timestamps events."""


def create_receipt(call: Call, event_id: str, file: Json | None) -> ReceiptPart:
    # An edit of a caption must include the file again, so the receipt stores it.
    return ReceiptPart(event_id, call.thread, call.reply_to, raw=file)


async def search_history(server: Homeserver, call: Call) -> Verdict:
    prepared = call.unit.prepared or {}
    oldest_ms = (prepared.get("after", call.first_attempt_at) - CLOCK_SKEW_SECONDS) * 1000
    user_id = (await server.get_identity()).user_id
    verdict = Verdict("not_sent")
    event_filter = {"senders": [user_id], "types": ["m.room.message", "m.room.encrypted"]}
    async for page in server.paginate_events(call.target.id, event_filter):
        # Check the sender, because any member can copy a marker.
        for event in (event for event in page if event["sender"] == user_id):
            # A redaction removes the marker. The transaction id remains visible to the sending device.
            key = event["content"].get(MARKER) or event.get("unsigned", {}).get("transaction_id")
            if key == call.key:
                return Verdict("sent", (create_receipt(call, event["event_id"], prepared.get("file")),))
            if event["origin_server_ts"] < oldest_ms:
                return verdict
            if key is None and not event["content"]:
                verdict = Verdict("unresolved", detail=f"it may be the redacted event {event['event_id']}")
    return verdict
