"""Selects the business accounts that the bot answers for. Anyone can connect a bot that has business mode."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from ...domain.errors import InvalidConfig
from ...domain.inbound.incoming import Incoming
from ...domain.target import Target
from ..call import PlatformError
from . import targets
from .bot_api import BotApi
from .payloads import UserOrChat


class _Connection(Struct):
    user: UserOrChat


class BusinessAccounts:
    def __init__(self, api: BotApi, allowed_ids: Collection[str | int] | None) -> None:
        """`allowed_ids` are the accounts' user ids, or None for every account."""
        self._api = api
        self._allowed_ids = None if allowed_ids is None else set(map(str, allowed_ids))
        self._owner_ids: dict[str, str] = {}
        """By connection id."""

    async def load_owner(self, target: Target | None) -> None:
        """Read the account of `target`, if that is a business chat. Raise `PlatformError` if a retry may succeed."""
        connection_id = targets.get_connection_id(target.id) if target else None
        if connection_id is None or connection_id in self._owner_ids:
            return
        request = {"business_connection_id": connection_id}
        try:
            connection = await self._api.invoke("getBusinessConnection", request, _Connection)
        except PlatformError as error:
            if error.failure.http_status not in (400, 403, 404):
                raise
        else:
            self._owner_ids[connection_id] = str(connection.user.id)

    def apply_filter(self, incoming: Incoming) -> Incoming:
        """Return `incoming`, with a rejection reason if it is in a business chat that must get no reply."""
        if (connection_id := targets.get_connection_id(incoming.target.id)) is None:
            return incoming
        if not self._is_allowed(owner_id := self._owner_ids.get(connection_id)):
            reason = f"the business account ({owner_id or 'unknown'}) is not in business_accounts"
            return replace(incoming, rejection_reason=reason)
        # A reply that the bot sends for one account reaches the other as an ordinary message.
        sender_id = incoming.sender.id if incoming.sender and incoming.kind != "action" else None
        if sender_id in self._owner_ids.values() and self._is_allowed(sender_id):
            return replace(incoming, rejection_reason="the bot also answers for the sender's business account")
        return incoming

    def _is_allowed(self, owner_id: str | None) -> bool:
        return self._allowed_ids is None or owner_id in self._allowed_ids


def check_account_ids(ids: object) -> None:
    if ids is None:
        return
    if isinstance(ids, str | bytes) or not (
        isinstance(ids, Collection) and all(map(targets.is_user_id, map(str, ids)))
    ):
        raise InvalidConfig(f"business_accounts must be a list of Telegram user ids, got {ids!r}")
