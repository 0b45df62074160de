"""The Mattermost adapter. An unknown outcome is retried with the same `pending_post_id`, or later reconciled."""

import hmac
import re
from collections.abc import Sequence
from typing import Unpack

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ...domain.batch import Unit
from ...domain.capabilities import Capabilities, Rate
from ...domain.content import Body, Reaction
from ...domain.errors import InvalidMessage
from ...domain.options import AdapterOptions
from ...domain.receipt import ReceiptPart, Verdict
from ...domain.relation import Reply
from ...domain.target import Target
from ...domain.value import Json
from ..call import Call, PlatformError, refused
from ..http import Upload
from ..http_adapter import HttpAdapter
from ..support.message_metadata import CLOCK_SKEW_SECONDS, before_posting, is_marker_of, write_marker
from ..support.settings import require_token
from ..transport.foreign_responses import match_json_fields
from . import reactions
from .api import DUPLICATE_POST_DELETED, USER_ID_PREFIX, RestApi
from .callbacks import Callbacks, NativeAttachment
from .content import CONTENT_PROPS
from .dialect import DIALECT, ID_PATTERN
from .mentions import resolve_mentions
from .payloads import MARKER, FileInfo, Post, User
from .receiver import MattermostReceiver

DEFAULT_TIMEOUT = 20.0
"""Shorter than the shared default, so that a retry fits in the 30-second lifetime of a `pending_post_id`."""

_ADDRESS = re.compile(
    rf"({ID_PATTERN}|({USER_ID_PREFIX}{ID_PATTERN}|@[a-z0-9][a-z0-9._-]{{0,63}}))(?:/({ID_PATTERN}))?"
)
_ERROR_FORMAT = match_json_fields(id=str, message=str)


class _UploadResponse(Struct):
    file_infos: tuple[FileInfo]


class _NativeProps(Struct):
    attachments: list[NativeAttachment] = []


class _NativePayload(Struct, forbid_unknown_fields=True):
    props: _NativeProps


class Mattermost(HttpAdapter):
    """One Mattermost bot account."""

    type = "mattermost"
    capabilities = Capabilities(
        text_limit=16383,
        upload=True,
        caption_limit=16383,
        album_limit=10,
        reply=True,
        native_thread=True,
        silent=True,
        button_value_bytes=2000,
        native_payloads=True,
        reactions=True,
        edit=True,
        delete=True,
        idempotency_window=30.0,
        reconcile=True,
        retry_after=True,
        origin="native",
    )
    dialect = DIALECT
    rates = (Rate(9, 1, burst=50),)

    def __init__(
        self,
        token: str,
        api_url: str,
        *,
        webhook_url: str | None = None,
        webhook_secret: str | None = None,
        command_tokens: Sequence[str] = (),
        **options: Unpack[AdapterOptions],
    ) -> None:
        """Configure the bot with `token` on the server at `api_url`. Raises `InvalidConfig` for an invalid argument.

        Buttons require `webhook_url` and `webhook_secret`, and slash commands require `command_tokens`.
        """
        require_token(token, "the Mattermost token", "create one under Bot Accounts")
        self._callbacks = Callbacks(webhook_url, webhook_secret, command_tokens)
        options.setdefault("timeout", DEFAULT_TIMEOUT)
        secrets = [token, webhook_secret, *command_tokens]
        super().__init__(_ERROR_FORMAT, secrets=secrets, connection=[token, api_url], **options)
        self.capabilities = replace(self.capabilities, buttons=self._callbacks.has_buttons)
        self._token = token.encode()
        self._api = RestApi(self._http, token, api_url)
        self._posts_url = self._api.build_url("posts")
        self.receiver = MattermostReceiver(self._api, self._callbacks)

    def parse_target(self, target: str) -> Target:
        if (match := _ADDRESS.fullmatch(target.lower())) is None:
            raise InvalidMessage(
                f"{target!r} is not a Mattermost chat: expected CHANNEL_ID[/ROOT_ID], @name or user:ID"
            )
        return Target("direct" if match[2] else "thread" if match[3] else "channel", match[1], match[3])

    def get_direct_target(self, user_id: str) -> Target | None:
        return Target("direct", USER_ID_PREFIX + user_id) if re.fullmatch(ID_PATTERN, user_id) else None

    def validate(self, body: Body) -> None:
        if body.buttons and not self.capabilities.buttons:
            raise InvalidMessage("Mattermost buttons require webhook_url and webhook_secret")
        super().validate(body)
        try:
            msgspec.convert(body.native or {"props": {}}, _NativePayload)
        except msgspec.ValidationError as error:
            expected = 'a Mattermost payload must be {"props": {...}}, and its attachments a list'
            raise InvalidMessage(f"{expected}: {error}") from None

    def needs_preparation(self, unit: Unit) -> bool:
        return unit.attachment is not None

    async def prepare(self, call: Call) -> Json:
        channel_id, file_ids = await self._api.get_channel_id(call), list[str]()
        for attachment in call.unit.attachments:
            if file_ids:
                await call.wait_for_account_rate()
            upload = Upload(attachment.name or attachment.kind, await call.read(attachment), attachment.content_type)
            form = {"channel_id": channel_id, "files": upload}
            response = await self._api.request("POST", self._api.build_url("files"), _UploadResponse, form=form)
            file_ids.append(response.file_infos[0].id)
        return {"file_ids": file_ids}

    async def send(self, call: Call) -> ReceiptPart:
        with before_posting(call):
            # A server restart discards pending ids, even inside the idempotency window.
            if call.is_possibly_sent and (post := await self._find_post(call)):
                return _create_receipt(post)
            channel_id, root_id = await self._api.get_channel_id(call), await self._get_root_id(call)
            text = await resolve_mentions(self._api, call)
        request = {
            "channel_id": channel_id,
            "root_id": root_id,
            "message": text,
            "props": self._build_props(call.unit, channel_id, root_id) | {MARKER: write_marker(call)},
            # Keyed with the token, because pending ids are shared by all users of a server.
            "pending_post_id": hmac.digest(self._token, call.key.encode(), "sha256").hex(),
            **(call.unit.prepared or {}),
        }
        params = {"silent": "true"} if call.intent.body.silent else None
        try:
            post = await self._api.request("POST", self._posts_url, Post, call=call, json=request, params=params)
        except PlatformError as error:
            if call.is_possibly_sent and DUPLICATE_POST_DELETED in error.failure.detail:
                return ReceiptPart(thread=root_id or None)  # The post was created and later deleted.
            raise
        if len(post.file_ids or ()) < len(call.unit.attachments):
            await self._roll_back_post(call, post)
        return _create_receipt(post)

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        with before_posting(call):
            id, patch = subject.platform_id or "", Json(message=await resolve_mentions(self._api, call))
        if not call.is_preview:
            with before_posting(call):
                post = await self._api.get(Post, "posts", id)
            # A patch replaces all props, including the marker.
            old_props = post.props or {}
            preserved = {name: value for name, value in old_props.items() if name not in CONTENT_PROPS}
            if (props := preserved | self._build_props(call.unit, post.channel_id, post.root_id)) != old_props:
                patch["props"] = props
        url = self._api.build_url("posts", id, "patch")
        await self._api.request("PUT", url, object, call=call, json=patch)

    async def delete(self, call: Call, subject: ReceiptPart) -> None:
        url = self._api.build_url("posts", subject.platform_id or "")
        try:
            await self._api.request("DELETE", url, object, call=call)
        except PlatformError as error:
            # Some server versions return 403 for a deleted post.
            if error.failure.kind not in ("permission", "not_found"):
                raise
            if (await self._http.request("GET", url, headers=self._api.headers)).status != 404:
                raise

    async def add_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await reactions.add_reaction(self._api, call, subject.platform_id or "", reaction.emoji)

    async def remove_reaction(self, call: Call, subject: ReceiptPart, reaction: Reaction) -> None:
        await reactions.remove_reaction(self._api, call, subject.platform_id or "", reaction.emoji)

    async def reconcile(self, call: Call) -> Verdict:
        post = await self._find_post(call)
        return Verdict("not_sent") if post is None else Verdict("sent", (_create_receipt(post),))

    async def probe(self) -> None:
        await self._api.get(User, "users", "me")

    async def check(self) -> str:
        bot_user = await self._api.get(User, "users", "me")
        if missing := await self._api.list_missing_permissions():
            advice = "add it to a team and a channel"
            raise refused("permission", f"@{bot_user.username} lacks {', '.join(missing)}: {advice}")
        return f"@{bot_user.username} (id {bot_user.id})"

    async def _get_root_id(self, call: Call) -> str:
        """A reply must reference the thread's root post."""
        relation = call.intent.relation
        if call.thread or not (isinstance(relation, Reply) and relation.reply_to):
            return call.thread or ""
        parent = await self._api.get(Post, "posts", relation.reply_to)
        return parent.root_id or parent.id

    def _build_props(self, unit: Unit, channel_id: str, root_id: str) -> Json:
        props = {name: value for name, value in (unit.native or {}).get("props", {}).items() if name != MARKER}
        if "attachments" in props:
            props["attachments"] = self._callbacks.bind_actions(props["attachments"], channel_id, root_id)
        if unit.buttons:
            rows = self._callbacks.build_attachments(unit.buttons, channel_id, root_id)
            props["attachments"] = [*props.get("attachments", ()), *rows]
        return props

    async def _find_post(self, call: Call) -> Post | None:
        bot_user = await self._api.get_current_user()
        channel_id = await self._api.get_channel_id(call)
        async for raw in self._api.paginate_posts(channel_id, call.first_attempt_at - CLOCK_SKEW_SECONDS):
            post = msgspec.convert(raw, Post)
            if post.user_id == bot_user.id and is_marker_of(call, post.marker):
                return post
        return None

    async def _roll_back_post(self, call: Call, post: Post) -> None:
        """Delete a post that lacks a file. If attaching fails, the server only logs it and creates the post."""
        try:
            await self.delete(call, _create_receipt(post))
        except PlatformError as error:
            raise PlatformError(replace(error.failure, not_posted=False)) from None
        raise refused("invalid_payload", "Mattermost did not attach the file")


def _create_receipt(post: Post) -> ReceiptPart:
    return ReceiptPart(post.id, thread=post.root_id or None)
