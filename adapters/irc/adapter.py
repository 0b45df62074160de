"""The IRC adapter. IRC has no acknowledgement, so a send succeeds if the server returns no error for it."""

import ssl
from collections.abc import Sequence
from typing import Unpack

from ...domain.capabilities import Capabilities, Rate
from ...domain.errors import InvalidConfig, InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart
from ...domain.target import Target
from ..base import Adapter
from ..call import Call
from .connection import Login
from .dialect import IrcDialect
from .lines import CHANNEL, MAX_CHANNEL_BYTES, MAX_TEXT_BYTES, NICK, fold_case
from .receiver import IrcReceiver


def _is_channel(name: str) -> bool:
    return bool(CHANNEL.fullmatch(name)) and len(name.encode()) <= MAX_CHANNEL_BYTES


class IRC(Adapter):
    """One nick on one IRC network."""

    type = "irc"
    capabilities = Capabilities(text_limit=MAX_TEXT_BYTES, text_unit="utf8", receipt_ids=False)
    dialect = IrcDialect()
    rates = (Rate(1, 2.0, burst=4),)
    spreads = False

    def __init__(
        self,
        host: str,
        nick: str,
        *,
        port: int | None = None,
        tls: bool = True,
        channels: Sequence[str] = (),
        password: str | None = None,
        sasl_account: str | None = None,
        sasl_password: str | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Connect to `host` as `nick` and join `channels`. `port` defaults to 6697, or to 6667 without `tls`.

        `password` is the server password. `sasl_password` enables SASL PLAIN as `sasl_account` (default: `nick`).
        Raises `InvalidConfig` for an invalid setting.
        """
        connection = [host, port, tls, nick, password, sasl_account, sasl_password]
        super().__init__(secrets=[password, sasl_password], connection=connection, **options)
        if not host:
            raise InvalidConfig(f"host must be the name or address of an IRC server, got {host!r}")
        if not NICK.fullmatch(nick):
            raise InvalidConfig(f"nick {nick!r} is not an IRC nick of at most 30 characters")
        if isinstance(channels, str) or not all(map(_is_channel, channels)):
            raise InvalidConfig(f'channels must be a list of names such as "#ops", got {channels!r}')
        if port is not None and not 0 < port < 65536:
            raise InvalidConfig(f"port must be from 1 to 65535, got {port!r}")
        if sasl_account and not sasl_password:
            raise InvalidConfig("sasl_account needs sasl_password")
        sasl = (sasl_account or nick, sasl_password) if sasl_password else None
        ssl_context = ssl.create_default_context() if tls else None
        login = Login(host, port or (6697 if tls else 6667), ssl_context, nick, password, sasl)
        self.receiver: IrcReceiver = IrcReceiver(login, channels, self.options.timeout)

    def parse_target(self, target: str) -> Target:
        if _is_channel(target):
            return Target("group", fold_case(target))
        if NICK.fullmatch(target):
            return Target("direct", fold_case(target))
        raise InvalidMessage(f"{target!r} is not an IRC target: write a nick, or a #channel of at most 50 bytes")

    def get_direct_target(self, user_id: str) -> Target | None:
        """An account's id gives None, because another user can hold the nick of the same name."""
        return Target("direct", fold_case(user_id)) if NICK.fullmatch(user_id) else None

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        connection, recipient = await self.receiver.get_connection(), call.target.id
        if call.target.kind == "group":
            await connection.join(recipient)
        await connection.execute(f"PRIVMSG {recipient} :{call.unit.text}", target=recipient, call=call)
        return ReceiptPart()

    async def probe(self) -> None:
        await (await self.receiver.get_connection()).execute()

    async def check(self) -> str:
        connection = await self.receiver.get_connection()
        for channel in self.receiver.channels:
            await connection.join(channel)
        return f"connected as {connection.nick}"

    async def close(self) -> None:
        await self.receiver.close()
