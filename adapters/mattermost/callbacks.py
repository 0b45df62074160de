"""Authenticates button and slash command callbacks. The server signs neither, so each contains a credential."""

import hmac
import json
import re
from collections.abc import Sequence
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct

from ...domain.content import Button, ButtonRows
from ...domain.errors import InvalidConfig
from ...domain.value import Json
from ..http import base_url
from ..markdown import neutralize_mentions
from ..receiver import WebhookRequest, same_secret
from .dialect import DIALECT, ID_PATTERN


class ActionContext(Struct, omit_defaults=True):
    """The server stores it with a button, hides it from clients, and returns it on a click."""

    value: str
    thread: str
    signature: str
    options: tuple[str, ...] | None = None
    """The values of a select menu. Empty if it lists users or channels, and None for a button."""
    selected_option: str | None = None
    """The server copies it from the client without a check, also for a button."""

    @property
    def selected_value(self) -> str | None:
        """The value of the click, or None if `selected_option` is not one that the menu offers."""
        if self.options is None:
            return self.value
        selected = self.selected_option or ""
        return selected if (selected in self.options if self.options else re.fullmatch(ID_PATTERN, selected)) else None


class _Option(Struct):
    value: str


class _NativeAction(Struct):
    id: str = ""
    name: str = ""
    type: str = "button"
    options: tuple[_Option, ...] = ()


class NativeAttachment(Struct):
    actions: tuple[_NativeAction, ...] | None = None


class ActionRequest(Struct):
    user_id: str
    channel_id: str
    post_id: str
    context: ActionContext
    user_name: str | None = None


class Callbacks:
    def __init__(self, url: str | None, secret: str | None, command_tokens: Sequence[str]) -> None:
        if url is not None:
            base_url(url, "webhook_url")
        if (url is None) != (secret is None) or not (secret is None or (isinstance(secret, str) and secret)):
            raise InvalidConfig("buttons require both webhook_url and a non-empty webhook_secret")
        if isinstance(command_tokens, str) or not all(isinstance(token, str) and token for token in command_tokens):
            raise InvalidConfig("command_tokens must be a list of non-empty slash command tokens")
        self.has_buttons = url is not None
        self.needs_webhook = self.has_buttons or bool(command_tokens)
        self._url, self._secret, self._command_tokens = url, secret, command_tokens

    def build_attachments(self, rows: ButtonRows, channel: str, thread: str) -> list[Json]:
        """Build one attachment per row. Mattermost has no URL buttons, so those become links."""
        attachments: list[Json] = []
        for row in rows:
            links = " · ".join(_format_link(button.label, button.url) for button in row if button.url)
            actions = [self._build_action(button, channel, thread) for button in row if not button.url]
            attachments.append({"text": DIALECT.neutralize_mass_mentions(links), "actions": actions})
        return attachments

    def bind_actions(self, attachments: list[Json], channel: str, thread: str) -> list[Json]:
        """Return native `attachments` in which each action without an `integration` calls this channel's webhook."""

        def bind_action(action: Json) -> Json:
            if "integration" in action:
                return action
            native = msgspec.convert(action, _NativeAction)
            options = tuple(option.value for option in native.options) if native.type == "select" else None
            return action | self._build_integration(channel, thread, native.id or native.name, options)

        if not self.has_buttons:
            return attachments
        return [
            attachment | {"actions": list(map(bind_action, attachment["actions"]))}
            if attachment.get("actions")
            else attachment
            for attachment in attachments
        ]

    def verify(self, request: WebhookRequest) -> bool:
        fields = parse_request(request)
        if "command" in fields:
            return any(same_secret(str(fields.get("token")), token) for token in self._command_tokens)
        action = msgspec.convert(fields, ActionRequest)
        context = action.context
        expected = self._sign(action.channel_id, context.thread, context.value, context.options)
        return self.has_buttons and same_secret(context.signature, expected) and context.selected_value is not None

    def _build_action(self, button: Button, channel: str, thread: str) -> Json:
        integration = self._build_integration(channel, thread, button.value or button.label, None)
        return {"type": "button", "name": button.label, **integration}

    def _build_integration(self, channel: str, thread: str, value: str, options: tuple[str, ...] | None) -> Json:
        context = ActionContext(value, thread, self._sign(channel, thread, value, options), options)
        return {"integration": {"url": self._url, "context": context}}

    def _sign(self, channel: str, thread: str, value: str, options: tuple[str, ...] | None) -> str:
        values = [channel, thread, value, *([] if options is None else [options])]
        return hmac.new((self._secret or "").encode(), json.dumps(values).encode(), "sha256").hexdigest()


def parse_request(request: WebhookRequest) -> Json:
    """A button click is JSON, and a slash command is a form."""
    if request.headers.get("content-type", "").startswith("application/json"):
        return msgspec.json.decode(request.body, type=Json)
    return dict(parse_qsl(request.body.decode()))


def _format_link(label: str, url: str) -> str:
    return DIALECT.link(DIALECT.text(neutralize_mentions(label, DIALECT, in_link=True)), url)
