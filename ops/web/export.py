"""Streams an export, for the console and the HTTP API."""

from aiohttp import web

from ...domain.search_filters import FILTERS
from ...messages.admin.health import log_unexpected_error
from .access import ACCESS
from .middleware import parse_fields
from .schemas import EXPORT_CONTENT_TYPES, ExportQuery

routes = web.RouteTableDef()


@routes.get("/export", allow_head=False)
async def stream_export(request: web.Request) -> web.StreamResponse:
    query = parse_fields(request.query, ExportQuery)
    chunks = request[ACCESS].export(query.format, {name: getattr(query, name) for name in FILTERS})
    # Invalid input raises here, while the status can still be set.
    first_chunk = await anext(chunks)
    response = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="export.{query.format}"'})
    response.content_type, response.charset = EXPORT_CONTENT_TYPES[query.format], "utf-8"
    await response.prepare(request)
    try:
        await response.write(first_chunk.encode())
        async for chunk in chunks:
            await response.write(chunk.encode())
    except Exception as error:
        if not isinstance(error, ConnectionError):
            log_unexpected_error("export", error)
        # Without its last chunk, a truncated export cannot be taken for a complete one.
        if request.transport is not None:
            request.transport.abort()
    return response
