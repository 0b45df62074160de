"""The API's authentication, and its routes for the whole ledger.

The API, `/health` and `/metrics` accept only a bearer token, which a browser never adds by itself.
"""

from aiohttp import web
from aiohttp.typedefs import Handler

from . import event_api, message_api, schemas
from .access import ACCESS, LedgerAccess, check_all_channels
from .login import AUTHENTICATOR
from .metrics import CONTENT_TYPE, Metrics
from .middleware import HttpError, check_can_write, create_json_response, parse_fields
from .openapi import CHECKPOINT_PATH, VERIFICATION_PATH
from .service import SERVICE
from .verifier import VERIFIER

METRICS = web.AppKey("metrics", Metrics)

_CHANNEL_SCOPED_HANDLERS = {
    route.handler for route in (*message_api.routes, *event_api.routes) if isinstance(route, web.RouteDef)
}
"""A token that is limited to channels is rejected by every other route, including any new one."""

routes = web.RouteTableDef()


def is_api_request(request: web.Request) -> bool:
    return request.path.startswith("/api/") or request.path in ("/health", "/metrics")


async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or (principal := request.app[AUTHENTICATOR].find_principal(token)) is None:
        raise HttpError(401, "a valid token is required, in the header `Authorization: Bearer TOKEN`")
    if request.match_info.http_exception is None:
        if request.match_info.handler not in _CHANNEL_SCOPED_HANDLERS:
            check_all_channels(principal)
        check_can_write(principal.can_write or request.method in ("GET", "HEAD"))
    request[ACCESS] = LedgerAccess(request.app[SERVICE], principal)
    return await handler(request)


def create_error_response(http_error: HttpError) -> web.Response:
    response = create_json_response(schemas.Error(str(http_error).encode(errors="replace").decode()), http_error.status)
    response.headers.update(http_error.headers)
    if http_error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@routes.get(CHECKPOINT_PATH)
async def get_checkpoint(request: web.Request) -> web.Response:
    return create_json_response(schemas.Checkpoint(await request.app[SERVICE].state.checkpoint()))


@routes.get(VERIFICATION_PATH)
async def verify_ledger(request: web.Request) -> web.Response:
    fields = {name: request.query.getall(name) for name in request.query}
    run = request.app[VERIFIER].start(parse_fields(fields, schemas.VerificationQuery).checkpoint)
    await run.finished.wait()
    if run.error is not None:
        raise run.error
    assert run.result is not None
    return create_json_response(schemas.build_verification(run.result))


@routes.get("/health")
async def get_health(request: web.Request) -> web.Response:
    health = schemas.build_health(await request.app[SERVICE].list_channel_health())
    return create_json_response(health, 200 if health.healthy else 503)


@routes.get("/metrics")
async def get_metrics(request: web.Request) -> web.Response:
    return web.Response(body=await request.app[METRICS].scrape(), headers={"Content-Type": CONTENT_TYPE})
