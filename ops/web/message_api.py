"""The API's routes for messages. They reach the ledger only through `ACCESS`, so any token may use them."""

import time

import msgspec
from aiohttp import web

from ...domain.errors import InvalidInput, InvalidMessage
from ...domain.inbound.state import Inbound
from ...domain.outbound.result import SendResult
from ...domain.outbound.state import Outbound
from ...domain.search_filters import FILTERS
from ...messages.admin.reports import ReportQuery, build_report_query, count_periods
from ...messages.validation import check_name
from . import schemas
from .access import ACCESS
from .export import stream_export
from .middleware import HttpError, create_json_response, parse_fields
from .openapi import EXPORT_PATH, KEY_HEADER, MESSAGES_PATH, STATS_PATH, build_description

MAX_PERIOD_COUNT = 10_080
"""The most minutes or hours in a report: a week of minutes. Each needs memory for every channel."""

_MESSAGE_PATH = f"{MESSAGES_PATH}/{{id:[^/]+}}"

routes = web.RouteTableDef()


@routes.post(MESSAGES_PATH)
async def send_message(request: web.Request) -> web.Response:
    (key, timeout), body = _parse_submission(request), await _read_body(request, schemas.NewMessage)
    return _create_result_response(await request[ACCESS].send(body.to, body.text, body.build_options(key), timeout))


@routes.patch(_MESSAGE_PATH)
async def edit_message(request: web.Request) -> web.Response:
    (key, timeout), body = _parse_submission(request), await _read_body(request, schemas.Edit)
    result = await request[ACCESS].revise("edit", request.match_info["id"], body.text, body.build_options(key), timeout)
    return _create_result_response(result)


@routes.delete(_MESSAGE_PATH)
async def delete_message(request: web.Request) -> web.Response:
    key, timeout = _parse_submission(request)
    await _check_no_body(request)
    result = await request[ACCESS].revise("delete", request.match_info["id"], "", {"key": key}, timeout)
    return _create_result_response(result)


@routes.post(f"{_MESSAGE_PATH}/cancel")
async def cancel_message(request: web.Request) -> web.Response:
    await _check_no_fields(request)
    return await _create_message_response(request, await request[ACCESS].cancel(request.match_info["id"]))


@routes.post(f"{_MESSAGE_PATH}/retry")
async def retry_message(request: web.Request) -> web.Response:
    await _check_no_fields(request)
    return await _create_message_response(request, await request[ACCESS].retry(request.match_info["id"]))


@routes.post(f"{_MESSAGE_PATH}/resolve")
async def resolve_message(request: web.Request) -> web.Response:
    parse_fields(request.query, schemas.NoFields)
    body = await _read_body(request, schemas.Resolution)
    if body.platform_id is not None:
        check_name("platform_id", body.platform_id)
        if not body.sent:
            raise InvalidInput(f"platform_id needs sent=true, got sent=false, platform_id={body.platform_id!r}")
    message = await request[ACCESS].resolve(request.match_info["id"], **msgspec.structs.asdict(body))
    return await _create_message_response(request, message)


@routes.get(MESSAGES_PATH)
async def search_messages(request: web.Request) -> web.Response:
    query = parse_fields(request.query, schemas.SearchQuery)
    filters = {name: getattr(query, name) for name in FILTERS}
    page = await request[ACCESS].read_page(filters, query.limit, query.cursor, query.order == "newest")
    return create_json_response(schemas.Matches(list(map(schemas.build_match, page.summaries)), page.next))


@routes.get(_MESSAGE_PATH)
async def get_message(request: web.Request) -> web.Response:
    return await _create_message_response(request, await request[ACCESS].find(request.match_info["id"]))


@routes.get(f"{_MESSAGE_PATH}/history")
async def get_history(request: web.Request) -> web.Response:
    return create_json_response(schemas.build_history(await request[ACCESS].read_timeline(request.match_info["id"])))


@routes.get(STATS_PATH)
async def get_stats(request: web.Request) -> web.Response:
    query = msgspec.structs.asdict(parse_fields(request.query, schemas.StatsQuery))
    _check_period_count(build_report_query(**query))
    return create_json_response(schemas.build_report(await request[ACCESS].read_report(query)))


@routes.get(EXPORT_PATH, allow_head=False)
async def export_messages(request: web.Request) -> web.StreamResponse:
    return await stream_export(request)


@routes.get("/api/v1/openapi.json")
async def get_openapi(request: web.Request) -> web.Response:
    return create_json_response(build_description())


def _parse_submission(request: web.Request) -> tuple[str, float]:
    """Return the idempotency key, and the seconds to wait for the outcome."""
    if not (key := request.headers.get(KEY_HEADER)):
        raise HttpError(400, f"the {KEY_HEADER} header is required, so that the request is safe to retry")
    return key, parse_fields(request.query, schemas.SendQuery).wait


async def _read_body[T](request: web.Request, into: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=into)
    except msgspec.ValidationError as error:
        raise InvalidMessage(str(error)) from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise HttpError(400, f"the body is not JSON: {error}") from None


async def _check_no_body(request: web.Request) -> None:
    """Reject a field such as `send_at`, which would have no effect. Some clients send `{}` or `null` for no body."""
    if (await request.read()).strip() not in (b"", b"null"):
        await _read_body(request, schemas.NoFields)


async def _check_no_fields(request: web.Request) -> None:
    parse_fields(request.query, schemas.NoFields)
    await _check_no_body(request)


def _create_result_response(result: SendResult) -> web.Response:
    response = create_json_response(schemas.build_result(result), 202 if result.status == "queued" else 200)
    response.headers["Location"] = f"{MESSAGES_PATH}/{result.id}"
    return response


async def _create_message_response(request: web.Request, message: Outbound | Inbound) -> web.Response:
    return create_json_response(schemas.build_message(message, await request[ACCESS].get_current_revision(message)))


def _check_period_count(query: ReportQuery) -> None:
    if query.period in ("minute", "hour") and (count := count_periods(query, time.time())) > MAX_PERIOD_COUNT:
        raise InvalidInput(
            f"a report by {query.period} can span at most {MAX_PERIOD_COUNT:,} {query.period}s, got {count:,}: "
            "set since and until, or group by day"
        )
