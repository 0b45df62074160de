"""The Integrity page: the current checkpoint, and the latest verification."""

import asyncio
from contextlib import suppress

from aiohttp import web

from ...domain.errors import InvalidInput
from .middleware import HttpError, read_form, to_http_error
from .service import SERVICE
from .templating import redirect, render_page
from .verifier import VERIFIER

VERIFY_WAIT_SECONDS = 1.0

routes = web.RouteTableDef()


@routes.get("/integrity")
async def show_integrity(request: web.Request) -> web.Response:
    return await _render(request)


@routes.post("/integrity")
async def start_verification(request: web.Request) -> web.Response:
    verifier, text = request.app[VERIFIER], (await read_form(request)).get("checkpoints", "")
    run, checkpoints = verifier.running, text.split()
    try:
        if run is None or run.checkpoints != checkpoints:
            run = verifier.start(checkpoints)
    except (InvalidInput, HttpError) as error:
        return await _render(request, to_http_error(error).status, text, str(error))
    with suppress(TimeoutError):
        await asyncio.wait_for(run.finished.wait(), VERIFY_WAIT_SECONDS)
    return redirect("/integrity")


async def _render(request: web.Request, status: int = 200, text: str = "", error_text: str = "") -> web.Response:
    checkpoint, run = await request.app[SERVICE].state.checkpoint(), request.app[VERIFIER].latest
    return await render_page(request, "integrity", status, checkpoint=checkpoint, run=run, text=text, error=error_text)
