"""Renders templates into responses. Every value is escaped, and no template marks one as safe."""

import time
from pathlib import Path
from typing import Final

from aiohttp import web
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...domain.formatting import format_count
from ...domain.inbound.state import Inbound
from ...domain.outbound.state import Outbound
from ...messages.admin.health import summarize_health
from .auth import Session
from .service import SERVICE

ATTENTION_STATUSES: Final = ("unknown_after_send", "failed", "undeliverable", "dead_letter", "unreadable")
SESSION = web.RequestKey("session", Session)

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
_STATUSES_BY_TONE = {
    "good": ("sent", "handled"),
    "warning": ("unknown_after_send", "unknown", "partial_failed"),
    "bad": ("failed", "undeliverable", "dead_letter", "unreadable"),
    "active": ("pending", "queued", "sending", "committing", "received", "handling", "waiting"),
}


def render(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    values = {"session": request.get(SESSION), "url": request.rel_url, "attention_count": 0} | values
    page = _TEMPLATES.get_template(f"{template}.html").render(values)
    return web.Response(status=status, body=page.encode(errors="replace"), content_type="text/html", charset="utf-8")


async def render_page(request: web.Request, template: str, status: int = 200, **values: object) -> web.Response:
    """Render with the status counts that the navigation bar shows."""
    state = request.app[SERVICE].state
    counts, paused_count = await state.counts(), len(await state.list_paused_channels())
    attention_count = paused_count + sum(counts.get(name, 0) for name in ATTENTION_STATUSES)
    totals = {"counts": counts, "paused_count": paused_count, "attention_count": attention_count}
    return render(request, template, status, **values | totals)


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


def format_label(name: str) -> str:
    return "unknown" if name == "unknown_after_send" else name.replace("_", " ")


def get_tone(status: str) -> str:
    return next((tone for tone, statuses in _STATUSES_BY_TONE.items() if status in statuses), "plain")


def format_number(value: float) -> str:
    return f"{value:,.0f}"


def format_duration(seconds: float) -> str:
    unit_seconds, unit = next((entry for entry in _UNITS if seconds >= entry[0]), (0.001, "ms"))
    value = seconds / unit_seconds
    return f"{round(value, 1 if value < 10 else 0):g} {unit}"


def format_datetime(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(at))


def format_age(at: float) -> str:
    age = time.time() - at
    return "just now" if age < 1 else f"{format_duration(round(age))} ago"


def capitalize_first(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}"


def is_holding_step(state: object) -> bool:
    return isinstance(state, Inbound) and state.status == "dead_letter" and state.held_step is not None


def is_awaiting_operator(state: object) -> bool:
    """False while a worker can still resolve an unknown outcome, and for a step, which needs its own decision."""
    if isinstance(state, Outbound):
        return state.status != "unknown_after_send" or state.is_held
    return state is not None and not is_holding_step(state)


_TEMPLATES.globals["attention_statuses"] = ATTENTION_STATUSES
_TEMPLATES.tests.update(holding_step=is_holding_step, awaiting_operator=is_awaiting_operator)
_FILTERS = (
    format_label,
    get_tone,
    format_number,
    format_count,
    format_duration,
    format_datetime,
    format_age,
    capitalize_first,
    summarize_health,
)
_TEMPLATES.filters.update({function.__name__: function for function in _FILTERS})
