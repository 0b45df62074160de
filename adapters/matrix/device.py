"""End-to-end encryption for this device.

It uses matrix-nio's Olm machine and store, but not its client. Every request is therefore sent once, through `Http`,
with the adapter's transaction id, and the engine owns the sync token.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import msgspec
from nio import EncryptionError, KeysClaimResponse, KeysQueryResponse, KeysUploadResponse, MegolmEvent, ToDeviceEvent
from nio.crypto import Olm, decrypt_attachment, encrypt_attachment

from ...domain.value import Json
from ..call import refused
from .api import Homeserver
from .key_store import KeyStore
from .requests import MARKER, RELATION

MEGOLM = "m.megolm.v1.aes-sha2"
ONE_TIME_KEY = "signed_curve25519"

log = logging.getLogger("sendledger")


class Device:
    def __init__(self, server: Homeserver, directory: Path) -> None:
        self._server = server
        self._store = KeyStore(directory)
        self._key_recipients: dict[str, set[tuple[str, str]]] = {}
        """The devices that have the current room key, by room id."""

    async def publish_identity(self) -> str:
        """Upload the device keys if they are unpublished, and return the Ed25519 fingerprint."""
        async with self._acquire_olm() as olm:
            return str(olm.account.identity_keys["ed25519"])

    async def process_sync(self, sync: Json) -> None:
        """Store the room keys in `sync`, which the server deletes at the next sync, and replenish one-time keys."""
        async with self._acquire_olm() as olm:
            for event in sync.get("to_device", {}).get("events", ()):
                if event.get("type") == "m.room.encrypted":
                    _import_room_key(olm, event)
            olm.uploaded_key_count = sync.get("device_one_time_keys_count", {}).get(ONE_TIME_KEY, 0)
            if olm.uploaded_key_count < olm.account.max_one_time_keys // 2:
                await self._upload_keys(olm)

    async def encrypt(self, room: str, settings: Json, content: Json) -> Json:
        if settings.get("algorithm", MEGOLM) != MEGOLM:
            raise refused("permission", "the room uses an unsupported encryption algorithm")
        params = {"not_membership": "leave"}
        members = (await self._server.request("GET", "rooms", room, "members", params=params))["chunk"]
        users = [member["state_key"] for member in members if member["content"]["membership"] in ("join", "invite")]
        async with self._acquire_olm() as olm:
            recipients = await self._establish_sessions(olm, users)
            # Rotate the key whenever the recipients change, so that a former member cannot decrypt new events.
            if olm.should_share_group_session(room) or recipients != self._key_recipients.get(room):
                await self._rotate_room_key(olm, room, users, settings)
                self._key_recipients[room] = recipients
            session = olm.outbound_group_sessions[room]
            # `group_encrypt` escapes non-ASCII characters, which would triple their size.
            plaintext = msgspec.json.encode({"type": "m.room.message", "room_id": room, "content": content})
            return {
                "algorithm": MEGOLM,
                "ciphertext": session.encrypt(plaintext.decode()),
                "session_id": session.id,
                "sender_key": olm.account.identity_keys["curve25519"],
                "device_id": olm.device_id,
                # In plaintext: the server aggregates relations, and reconciliation must work without keys.
                **{key: content[key] for key in (RELATION, MARKER) if key in content},
            }

    async def has_key(self, room: str, session: str) -> bool:
        async with self._acquire_olm() as olm:
            return _find_sender_key(olm, room, session) is not None

    async def is_key_of_sender(self, room: str, event: Json) -> bool:
        """Whether the room key of a decrypted `event` came from a device of its `sender`, which the server can set."""
        sender, session_id = event["sender"], event["content"]["session_id"]
        async with self._acquire_olm() as olm:
            identity_key = _find_sender_key(olm, room, session_id)
            signing_key = olm.inbound_group_store[room][identity_key][session_id].ed25519

            def is_known() -> bool:
                # Deleted devices count: the message can be older than the logout.
                devices = olm.device_store[sender].values()
                return any((device.curve25519, device.ed25519) == (identity_key, signing_key) for device in devices)

            if not is_known():
                olm.handle_response(KeysQueryResponse(await self._query_device_keys([sender]), {}))
            return is_known()

    async def decrypt(self, room: str, event: Json) -> Json | None:
        """Return the decrypted event, or None if decryption fails."""
        async with self._acquire_olm() as olm:
            try:
                # nio requires these two fields, but they are optional and untrusted.
                sender_key = _find_sender_key(olm, room, event["content"]["session_id"])
                source = {"sender_key": sender_key, "device_id": ""}
                megolm_event = MegolmEvent.from_dict(event | {"content": event["content"] | source})
                plaintext = olm.decrypt_megolm_event(megolm_event, room).source
                relation = {key: event["content"][key] for key in (RELATION,) if key in event["content"]}
                return event | {"type": str(plaintext["type"]), "content": plaintext["content"] | relation}
            except Exception:  # The input is untrusted, and nio has no common exception class for it.
                return None

    async def upload(self, data: bytes) -> Json:
        ciphertext, keys = await asyncio.to_thread(encrypt_attachment, data)
        return {**keys, "url": await self._server.upload(ciphertext, "application/octet-stream")}

    async def download(self, file: Json) -> bytes:
        try:
            keys = file["key"]["k"], file["hashes"]["sha256"], file["iv"]
            ciphertext = await self._server.download(file["url"])
            return bytes(await asyncio.to_thread(decrypt_attachment, ciphertext, *keys))
        except EncryptionError, LookupError, TypeError, ValueError:
            raise refused("invalid_payload", "the attachment does not match its key or its hash") from None

    def close(self) -> None:
        self._store.close()

    @asynccontextmanager
    async def _acquire_olm(self) -> AsyncIterator[Olm]:
        async with self._store.acquire(await self._server.get_identity()) as olm:
            if not olm.account.shared:
                await self._check_published_keys(olm)
                await self._upload_keys(olm)
            yield olm

    async def _check_published_keys(self, olm: Olm) -> None:
        published = (await self._query_device_keys([olm.user_id])).get(olm.user_id, {}).get(olm.device_id)
        if published and published["keys"].get(f"ed25519:{olm.device_id}") != olm.account.identity_keys["ed25519"]:
            detail = f"the device {olm.device_id} has keys that are not in encryption_store"
            raise refused("permission", f"{detail}: restore the store, or log in again for a new device")

    async def _upload_keys(self, olm: Olm) -> None:
        keys = olm.share_keys()
        olm.save_account()  # Before the upload, so that a crash cannot lose a published key.
        response = await self._server.request("POST", "keys", "upload", body=keys)
        olm.handle_response(KeysUploadResponse(0, response["one_time_key_counts"].get(ONE_TIME_KEY, 0)))

    async def _query_device_keys(self, users: Sequence[str]) -> Json:
        body: Json = {"device_keys": {user: [] for user in users}}
        return dict((await self._server.request("POST", "keys", "query", body=body)).get("device_keys", {}))

    async def _establish_sessions(self, olm: Olm, users: list[str]) -> set[tuple[str, str]]:
        """Return the devices with an Olm session. Always queries, because a send-only process does not sync."""
        olm.handle_response(KeysQueryResponse(await self._query_device_keys(users), {}))
        if missing := olm.get_missing_sessions(users):
            requested_keys = {user: dict.fromkeys(devices, ONE_TIME_KEY) for user, devices in missing.items()}
            response = await self._server.request("POST", "keys", "claim", body={"one_time_keys": requested_keys})
            olm.handle_response(KeysClaimResponse(response["one_time_keys"], {}))
        devices = (device for user in users for device in olm.device_store.active_user_devices(user))
        return {(device.user_id, device.id) for device in devices if olm.session_store.get(device.curve25519)}

    async def _rotate_room_key(self, olm: Olm, room: str, users: list[str], settings: Json) -> None:
        olm.create_outbound_group_session(room)
        session = olm.outbound_group_sessions[room]
        if type(count := settings.get("rotation_period_msgs")) is int:
            session.max_messages = max(1, min(count, session.max_messages))
        if type(period := settings.get("rotation_period_ms")) is int:
            session.max_age = min(timedelta(milliseconds=max(period, 3_600_000)), session.max_age)
        for _, messages in olm.share_group_session_parallel(room, users, ignore_unverified_devices=True):
            await self._server.request("PUT", "sendToDevice", "m.room.encrypted", uuid4().hex, body=messages)
        session.mark_as_shared()


def _find_sender_key(olm: Olm, room: str, session: str) -> str | None:
    """Return the identity key of the device that shared this room key, or None if the key is missing."""
    return next((key for key, sessions in olm.inbound_group_store[room].items() if session in sessions), None)


def _import_room_key(olm: Olm, event: Json) -> None:
    # An Olm message decrypts only once, so its ratchet step and its room key are stored in one transaction.
    with olm.store.database.atomic():
        try:
            olm.handle_to_device_event(ToDeviceEvent.parse_event(event))
        except (LookupError, TypeError, ValueError, AttributeError, EncryptionError) as error:
            log.warning("a Matrix key message from %r is unreadable: %s", event.get("sender"), type(error).__name__)
