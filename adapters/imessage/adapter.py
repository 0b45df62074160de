"""The iMessage adapter. An interrupted send has an unknown outcome, unless `tracked` lets the adapter set its GUID."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack, get_args
from uuid import NAMESPACE_OID, uuid5

from msgspec import Struct
from msgspec.structs import replace

from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Reaction
from ...domain.errors import InvalidConfig
from ...domain.failure import Failure
from ...domain.options import AdapterOptions
from ...domain.outbound.intent import Intent
from ...domain.receipt import Receipt, ReceiptPart, Verdict
from ...domain.target import Target
from ...domain.value import Json
from ..base import Adapter
from ..call import Call, PlatformError, refused
from ..transport.jsonrpc import parse_command_line
from .api import BLOCKED_ERROR_PREFIX, create_client
from .receiver import EchoCache, IMessageReceiver
from .targets import Service, build_chat_params, get_direct_target, parse_target


class _SendResult(Struct):
    ok: bool
    guid: str | None = None


class _SendStatus(Struct):
    guid: str  # As stored in the database; the letter case can differ from the request's.
    send_state: str
    status_fields: Json | None = None  # None if the database has no row with this GUID.

    @property
    def is_sent(self) -> bool:
        return self.send_state in ("sent", "delivered")


class _ServerStatus(Struct):
    methods: list[str]


class IMessage(Adapter):
    """The Messages account of the Mac that runs `imsg`."""

    type = "imessage"
    capabilities = Capabilities(text_limit=4000, upload=True, receipt_ids=False)
    rates = (Rate(1, 1, burst=5),)
    spreads = False

    def __init__(
        self,
        command: str | Sequence[str] = "imsg",
        *,
        service: Service = "imessage",
        tracked: bool = False,
        attachments_dir: str = "~/Library/Messages/Attachments",
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the `imsg` `command`, and the `service` for sends to a handle.

        `tracked` requires the imsg bridge: it sends only text, but can add reactions and reconcile an interrupted send.
        Only files in `attachments_dir` can be downloaded. Raises `InvalidConfig` for an invalid setting.
        """
        if service not in get_args(Service.__value__):
            raise InvalidConfig(f'service must be "imessage", "sms" or "auto", got {service!r}')
        # Messages performs one send at a time, and a send queued inside imsg has an unknown outcome after a crash.
        options.setdefault("concurrency", 1)
        super().__init__(connection=[command], **options)
        if tracked:
            self.capabilities = replace(
                self.capabilities, upload=False, reactions=True, reconcile=True, proves_absence=False
            )
        self._service, self._tracked = service, tracked
        self._echo_cache = EchoCache()
        # The watch has its own subprocess, so that restarting a blocked sender does not interrupt it.
        arguments = parse_command_line(command, "command")
        self._sender, self._watcher = (create_client(arguments, self.secrets, self.options.timeout) for _ in range(2))
        self.receiver = IMessageReceiver(self._watcher, self._echo_cache, Path(attachments_dir).expanduser())

    def parse_target(self, target: str) -> Target:
        return parse_target(target)

    def get_direct_target(self, user_id: str) -> Target | None:
        return get_direct_target(user_id)

    async def send(self, call: Call) -> ReceiptPart:
        call.mark_not_written()
        self._echo_cache.add(call.target.id, call.unit.text)  # The echo can arrive before the response.
        if self._tracked:
            return await self._send_tracked(call)
        chat = build_chat_params(call.target, self._service)
        if (attachment := call.unit.attachment) is None:
            return await self._post("send", chat | {"text": call.unit.text}, call)
        with TemporaryDirectory(prefix="sendledger-") as directory:
            file = Path(directory, re.sub(r"[^\w .()-]", "_", attachment.name)[-60:].lstrip(".") or attachment.kind)
            await asyncio.to_thread(file.write_bytes, await call.read(attachment))
            return await self._post("send", chat | {"file": str(file)}, call)

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._send_tapback(call, subject, reaction, remove=False)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await self._send_tapback(call, subject, reaction, remove=True)

    async def reconcile(self, call: Call) -> Verdict:
        """Never return `not_sent`: the row can be written late, or under a different GUID."""
        status = await self._get_status(call)
        if status.is_sent:
            return Verdict("sent", (ReceiptPart(status.guid),))
        if status.status_fields is None:
            return Verdict("unresolved", detail="Messages has no row with this GUID, but may have rewritten the GUID")
        return Verdict("unresolved", detail=f"Messages reports send_state {status.send_state!r}")

    async def after_send_success(self, intent: Intent, receipt: Receipt) -> None:
        """Refill the echo cache, because after a recovery some parts were sent by another process."""
        for unit in self.render(receipt.message_id, intent.body):
            self._echo_cache.add(receipt.target.id, unit.text)

    async def probe(self) -> None:
        await self._sender.request("chats.list", {"limit": 1}, object)

    async def check(self) -> str:
        await self.probe()
        if self._tracked and "send.tracked" not in (await self._sender.request("status", {}, _ServerStatus)).methods:
            raise refused("permission", "tracked requires the imsg bridge: run `imsg launch`")
        return "imsg reads the Messages database"

    async def close(self) -> None:
        await asyncio.gather(self._sender.close(), self._watcher.close())

    async def _send_tapback(self, call: Call, subject: ReceiptPart, reaction: Reaction, *, remove: bool) -> None:
        chat = {"chat_guid" if ";" in call.target.id else "chat_identifier": call.target.id}
        params = {"message_guid": subject.platform_id, "reaction": reaction.emoji, "remove": remove}
        await self._post("tapback", chat | params, call)

    async def _send_tracked(self, call: Call) -> ReceiptPart:
        content = {"text": call.unit.text, "attempt_id": _derive_guid(call)}
        try:
            return await self._post("send.tracked", build_chat_params(call.target, self._service) | content, call)
        except PlatformError as error:
            if error.failure.is_ambiguous or error.failure.outage:
                raise
            # A duplicate GUID gives the same error as a send that never started. Only the database distinguishes them.
            try:
                status = await self._get_status(call)
            except PlatformError:
                raise PlatformError(replace(error.failure, not_posted=False)) from None
            if status.is_sent:
                return ReceiptPart(status.guid)
            # The rejection proves that nothing was posted, unless an earlier attempt may have reserved the GUID.
            not_posted = status.status_fields is None and not call.is_possibly_sent
            raise PlatformError(replace(error.failure, not_posted=not_posted)) from None

    async def _get_status(self, call: Call) -> _SendStatus:
        return await self._sender.request("message.send_status", {"guid": _derive_guid(call)}, _SendStatus)

    async def _post(self, method: str, params: Json, call: Call) -> ReceiptPart:
        try:
            result = await self._sender.request(method, params, _SendResult, call)
        except PlatformError as error:
            if error.failure.detail.startswith(BLOCKED_ERROR_PREFIX):
                await self._sender.close()
            raise
        if not result.ok:
            raise PlatformError(Failure("unknown", "imsg did not confirm the send"))
        return ReceiptPart(result.guid or None)


def _derive_guid(call: Call) -> str:
    return str(uuid5(NAMESPACE_OID, call.key))
