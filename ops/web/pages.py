"""The console's read-only pages. Each reads a bounded number of messages."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from ...domain.errors import InvalidInput, NotFound
from ...domain.inbound.state import Inbound
from ...domain.live.events import PreviewEdited
from ...domain.outbound.state import Outbound
from ...domain.search_filters import FILTERS, TIME_FILTERS
from ...messages.admin.filters import FILTER_CHOICES
from ...messages.validation import ACTOR_TAG_PREFIX, check_choice
from .actions import MAX_SELECTION_SIZE
from .charts import DEFAULT_RANGE, load_chart_values
from .middleware import parse_fields
from .rows import load_rows, load_window
from .service import SERVICE, Page
from .templating import ATTENTION_STATUSES, redirect, render_page

PAGE_SIZE = 50
MAX_MATCH_COUNT = 1000
"""A search stops counting here, so that its cost is bounded."""
CONTEXT_ROW_COUNT = 3
LATEST_ROW_COUNT = 6
MAX_LIST_ITEMS = 200

routes = web.RouteTableDef()


class _PageQuery(Struct):
    before: int | None = None
    after: Annotated[int, Meta(ge=0)] | None = None
    around: str | None = None
    status: str | None = None
    show_all: bool = False
    to: str = ""
    q: str = ""
    range: str = DEFAULT_RANGE


@routes.get("/")
async def show_overview(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    channels = await service.list_channel_health()
    backlog_size = sum(health.waiting for health in channels)
    chart_values = await load_chart_values(service.state, parse_fields(request.query, _PageQuery).range, channels)
    return await render_page(
        request,
        "overview",
        200,
        channels=channels,
        backlog_size=backlog_size,
        rows=await load_rows(service, (await service.read_page({}, LATEST_ROW_COUNT)).summaries),
        **chart_values,
    )


@routes.get("/attention")
async def show_attention(request: web.Request) -> web.Response:
    service, query, groups = request.app[SERVICE], parse_fields(request.query, _PageQuery), []
    statuses, limit = list(ATTENTION_STATUSES), PAGE_SIZE
    if query.status in ATTENTION_STATUSES:
        statuses, limit = [query.status], MAX_SELECTION_SIZE if query.show_all else PAGE_SIZE
    for status in statuses:
        if (page := await service.read_page({"status": status}, limit, query.before)).summaries:
            groups.append((status, await load_rows(service, page.summaries), page.next))
    channels = [health for health in await service.list_channel_health() if health.problems]
    limits = {"limit": limit, "max_selection_size": MAX_SELECTION_SIZE}
    return await render_page(request, "attention", groups=groups, channels=channels, **limits)


@routes.get("/find")
async def find_message(request: web.Request) -> web.Response:
    """Redirect from the search box, which accepts any identifier of a message, or else words of its text."""
    if not (identifier := parse_fields(request.query, _PageQuery).q.strip()):
        return redirect("/messages")
    try:
        field, matches = await request.app[SERVICE].state.search_identifier(identifier)
    except NotFound:
        field, matches = "text", []
    if field != "to" and len(matches) == 1:
        return redirect(f"/messages/{matches[0].id}")
    url = request.rel_url.with_path("/conversation" if field == "to" else "/messages")
    return redirect(str(url.with_query({field: identifier})))


@routes.get("/messages")
async def search_messages(request: web.Request) -> web.Response:
    service, page, match_count, error_text = request.app[SERVICE], Page([], None), 0, None
    fields = {name: value.strip() for name, value in request.query.items() if value.strip()}
    filters: dict[str, str | datetime] = {}
    try:
        cursor = parse_fields(fields, _PageQuery).before
        fields.pop("before", None)
        filters = _parse_filters(fields)
        page = await service.read_page(filters, PAGE_SIZE, cursor)
        match_count = len(page.summaries)
        if cursor is not None or page.next is not None:
            match_count = len((await service.read_page(filters, MAX_MATCH_COUNT + 1)).summaries)
    except InvalidInput as error:
        error_text = str(error)
    rows, status = await load_rows(service, page.summaries), 422 if error_text else 200
    form = {"filters": FILTERS, "choices": FILTER_CHOICES, "time_filters": TIME_FILTERS, "fields": fields}
    results = {"rows": rows, "next": page.next, "match_count": match_count, "max_match_count": MAX_MATCH_COUNT}
    export_query = {"sender": filters["sender"]} if "sender" in filters else _serialize_filters(filters)
    return await render_page(request, "search", status, error=error_text, export_query=export_query, **form, **results)


@routes.get("/conversation")
async def show_conversation(request: web.Request) -> web.Response:
    service, query = request.app[SERVICE], parse_fields(request.query, _PageQuery)
    position, earlier_count, current_id = query.before, PAGE_SIZE, None
    if query.around is not None and (summary := await service.state.find_summary(query.around)):
        position, earlier_count, current_id = summary.position, PAGE_SIZE // 2, summary.id
    elif query.after is not None:
        position, earlier_count = query.after + 1, 0
    window = await load_window(service, query.to, position, earlier_count, PAGE_SIZE - earlier_count)
    return await render_page(request, "conversation", to=query.to, window=window, current_id=current_id)


@routes.get("/messages/{id}")
async def show_message(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    timeline = await service.state.timeline(request.match_info["id"])
    state, context_rows = timeline.state, []
    summary = await service.state.find_summary(state.id)
    assert summary is not None
    if summary.to:
        context_rows = (
            await load_window(service, summary.to, summary.position, CONTEXT_ROW_COUNT, CONTEXT_ROW_COUNT + 1)
        ).rows
    replies = await service.state.find_many([reply.result.id for reply in timeline.replies[:MAX_LIST_ITEMS]])
    edits = [step for step in timeline.steps if step.type in ("preview_started", "preview_edited")]
    return await render_page(
        request,
        "message",
        kind="outbound" if isinstance(state, Outbound) else "inbound" if isinstance(state, Inbound) else "erased",
        state=state,
        summary=summary,
        timeline=timeline,
        context_rows=context_rows,
        undeliverable_ids=[
            id for id, reply in replies.items() if isinstance(reply, Outbound) and reply.is_undeliverable
        ],
        steps=[step for step in timeline.steps if step.type not in ("preview_edited", "preview_shown")],
        edits=[(step, step.event.prefix_length if isinstance(step.event, PreviewEdited) else 0) for step in edits],
        max_items=MAX_LIST_ITEMS,
        actor_tag_prefix=ACTOR_TAG_PREFIX,
    )


def _parse_filters(fields: Mapping[str, str]) -> dict[str, str | datetime]:
    for name in fields:
        check_choice("filter", name, FILTERS)
    return {name: _parse_utc_time(value) if name in TIME_FILTERS else value for name, value in fields.items()}


def _serialize_filters(filters: Mapping[str, str | datetime]) -> dict[str, str]:
    return {name: value if isinstance(value, str) else value.isoformat() for name, value in filters.items()}


def _parse_utc_time(text: str) -> datetime:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{text!r} is not a time: expected the format 2030-01-31T09:00") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC)
