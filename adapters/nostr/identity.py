"""The account's key pair, and every use of nostr-sdk. Events are passed as JSON objects."""

import json

import msgspec
import nostr_sdk as sdk

from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.value import Json


def parse_public_key(text: str) -> str:
    try:
        return str(sdk.PublicKey.parse(text).to_hex())
    except sdk.NostrSdkError:
        # The error omits `text`, because it may be a secret key passed by mistake.
        raise InvalidMessage("this is not a Nostr public key: write an npub, or 64 hex digits") from None


def format_npub(public_key: str) -> str:
    return str(sdk.PublicKey.parse(public_key).to_bech32())


def is_signed(event: Json) -> bool:
    try:
        return bool(sdk.Event.from_json(json.dumps(event)).verify())
    except sdk.NostrSdkError:
        return False


class Identity:
    def __init__(self, secret_key: str) -> None:
        try:
            self._keys = sdk.Keys.parse(secret_key)
        except sdk.NostrSdkError:
            raise InvalidConfig("secret_key must be an nsec, or 64 hex digits") from None
        self.public_key: str = self._keys.public_key().to_hex()
        self.npub: str = format_npub(self.public_key)

    def create_rumor(self, kind: int, created_at: int, tags: list[list[str]], content: str = "") -> Json:
        """Return an unsigned event with its id."""
        fields = {"pubkey": self.public_key, "created_at": created_at, "kind": kind, "tags": tags, "content": content}
        return _to_json(_parse_unsigned(fields).ensure_id())

    def sign(self, rumor: Json) -> Json:
        return _to_json(self._keys.sign_event(_parse_unsigned(rumor)))

    def wrap(self, rumor: Json, recipient: str) -> Json:
        """Return a NIP-59 gift wrap of `rumor`. Each call returns a different event id."""
        try:
            recipient_key = sdk.PublicKey.parse(recipient)
            return _to_json(sdk.nip59_make_gift_wrap(self._keys, recipient_key, _parse_unsigned(rumor)))
        except sdk.NostrSdkError as error:
            raise ValueError(f"cannot encrypt the message: {error}") from None

    def unwrap(self, wrap: Json) -> Json:
        """Return the rumor in `wrap`, with a recomputed id. Raise `ValueError` unless its author signed the seal."""
        if not is_signed(wrap):
            raise ValueError("the gift wrap is not a signed event")
        try:
            gift = sdk.UnwrappedGift.from_gift_wrap(self._keys, sdk.Event.from_json(json.dumps(wrap)))
        except sdk.NostrSdkError as error:
            raise ValueError(f"cannot decrypt the gift wrap: {error}") from None
        rumor = _to_json(gift.rumor())
        if rumor["pubkey"] != gift.sender().to_hex():
            raise ValueError("the rumor's pubkey differs from the seal's")
        rumor.pop("id", None)
        return _to_json(_parse_unsigned(rumor).ensure_id())


def _parse_unsigned(fields: Json) -> sdk.UnsignedEvent:
    return sdk.UnsignedEvent.from_json(json.dumps(fields))


def _to_json(event: sdk.Event | sdk.UnsignedEvent) -> Json:
    return msgspec.json.decode(event.as_json(), type=dict)
