"""The Send page. Its URL contains the idempotency key, so a form that is loaded or submitted again sends once."""

from collections.abc import Mapping
from hashlib import sha256
from secrets import token_hex
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from ...domain.errors import KeyReused, SendledgerError
from ...domain.relation import System
from ...messages.options import SendOptions
from .middleware import check_can_write, parse_fields, read_form, to_http_error
from .service import SERVICE
from .templating import SESSION, redirect, render_page

PATH = "/send"
SEND_WAIT_SECONDS = 1.0

routes = web.RouteTableDef()


class _SendQuery(Struct):
    key: Annotated[str, Meta(pattern=r"^console-[0-9a-f]{16}\Z")]
    to: str = ""


class _SendForm(Struct):
    key: str
    to: str = ""
    text: str = ""
    plain: bool = False
    silent: bool = False


def extract_draft(fields: Mapping[str, str]) -> dict[str, str]:
    return {name: fields[name] for name in _SendForm.__struct_fields__ if name in fields}


@routes.get(PATH)
async def show_send_form(request: web.Request) -> web.Response:
    session = request[SESSION]
    check_can_write(session.principal.can_write)
    if "key" not in request.query:
        return redirect(str(request.rel_url.update_query(key=f"console-{token_hex(8)}")))
    query = parse_fields(request.query, _SendQuery)
    if matches := await request.app[SERVICE].state.list(key=query.key, limit=1):
        return await render_page(request, "send_done", summary=matches[0])
    if session.draft.get("key") == query.key:
        return await render_draft(request, session.draft, 200, "this message has not been sent yet")
    return await _render_form(request, _SendForm(query.key, query.to))


@routes.post(PATH)
async def send_message(request: web.Request) -> web.Response:
    form = parse_fields(await read_form(request), _SendForm)
    options = SendOptions(key=form.key, plain=form.plain, silent=form.silent, relation=System("control_ui"))
    service = request.app[SERVICE]
    text, actor = form.text.replace("\r\n", "\n"), request[SESSION].principal.name
    if not text.strip():
        return await _render_form(request, form, 422, "the message has no text")
    try:
        result = await service.send(form.to.strip(), text, options, actor=actor, timeout=SEND_WAIT_SECONDS)
    except KeyReused:
        # The next key is derived, so that a reload of this response does not produce a third one.
        form.key = f"console-{sha256(form.key.encode()).hexdigest()[:16]}"
        return await _render_form(request, form, 409, "this form already sent a different text: submit it again")
    except SendledgerError as error:
        return await _render_form(request, form, to_http_error(error).status, str(error))
    return redirect(f"/messages/{result.id}?done=send")


async def render_draft(request: web.Request, draft: Mapping[str, str], status: int, error_text: str) -> web.Response:
    return await _render_form(request, parse_fields(draft, _SendForm), status, error_text)


async def _render_form(request: web.Request, form: _SendForm, status: int = 200, error_text: str = "") -> web.Response:
    channels = request.app[SERVICE].channel_names
    return await render_page(request, "send", status, form=form, error=error_text, channels=channels)
