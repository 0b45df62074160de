"""Console authentication: exchanges a token for a session cookie, and checks every form against CSRF."""

import re
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from . import send_form
from .access import ACCESS, LedgerAccess, check_all_channels
from .auth import SESSION_SECONDS, Authenticator, compare_secrets
from .integrity import start_verification
from .middleware import HttpError, check_can_write, check_same_origin, read_form
from .service import SERVICE
from .templating import SESSION, redirect, render

AUTHENTICATOR = web.AppKey("authenticator", Authenticator)
MAX_DRAFT_BYTES = 256 << 10
MAX_SIGN_IN_BYTES = MAX_DRAFT_BYTES + 8192

_LOCAL_PATH = re.compile(r"/(\w[!-~]*)?")

routes = web.RouteTableDef()


async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method not in ("GET", "HEAD"):
        check_same_origin(request)
    if request.match_info.handler is sign_in:
        return await handler(request)
    if (session := request.app[AUTHENTICATOR].find_session(_get_cookie(request))) is None:
        return await _prompt_for_sign_in(request)
    request[SESSION], request[ACCESS] = session, LedgerAccess(request.app[SERVICE], session.principal)
    if request.method not in ("GET", "HEAD"):
        check_can_write(session.principal.can_write or request.match_info.handler in (sign_out, start_verification))
        form = await read_form(request)
        if not compare_secrets(form.get("csrf_token", ""), session.csrf_token):
            if request.path == send_form.PATH:
                error_text = "the form is from an earlier session, and was not sent: submit it again"
                return await send_form.render_draft(request, form, 403, error_text)
            raise HttpError(403, "the form's CSRF token is invalid, and nothing was changed: reload the page")
    return await handler(request)


async def _prompt_for_sign_in(request: web.Request) -> web.Response:
    """After a form, say that it had no effect. The sign-in form carries an unsent message along."""
    if request.method in ("GET", "HEAD"):
        return render(request, "sign_in", 401, next_url=str(request.rel_url), draft={})
    next_url, draft = "/", {}
    with suppress(ValueError, HttpError, web.HTTPRequestEntityTooLarge):
        next_url = urlsplit(request.headers.get("Referer", "")).path
        if request.path == send_form.PATH:
            draft = send_form.extract_draft(await read_form(request.clone(client_max_size=MAX_DRAFT_BYTES)))
    return render(request, "sign_in", 401, next_url=next_url, draft=draft, is_expired=request.path != "/sign-out")


@routes.post("/sign-in")
async def sign_in(request: web.Request) -> web.Response:
    form, authenticator = await read_form(request.clone(client_max_size=MAX_SIGN_IN_BYTES)), request.app[AUTHENTICATOR]
    next_url = form["next_url"] if _LOCAL_PATH.fullmatch(form.get("next_url", "")) else "/"
    draft = send_form.extract_draft(form)
    if (principal := authenticator.find_principal(form.get("token", ""))) is None:
        return render(request, "sign_in", 401, next_url=next_url, draft=draft, is_rejected=True)
    check_all_channels(principal)
    response = redirect(f"{send_form.PATH}?{urlencode({'key': draft['key']})}" if "key" in draft else next_url)
    response.set_cookie(
        _get_cookie_name(request),
        authenticator.create_session(principal, draft),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="Lax",
        secure=request.headers.get("Origin", "").startswith("https:"),
    )
    return response


@routes.get("/sign-in")
async def redirect_to_overview(request: web.Request) -> web.Response:
    return redirect("/")


@routes.post("/sign-out")
async def sign_out(request: web.Request) -> web.Response:
    request.app[AUTHENTICATOR].delete_session(_get_cookie(request))
    response = redirect("/")
    response.del_cookie(_get_cookie_name(request))
    return response


def _get_cookie(request: web.Request) -> str:
    return request.cookies.get(_get_cookie_name(request), "")


def _get_cookie_name(request: web.Request) -> str:
    """Browsers share cookies between ports, so two consoles on one host need two names."""
    port = request.host.rpartition(":")[2]
    return f"sendledger-{port}" if port.isascii() and port.isdecimal() else "sendledger"
