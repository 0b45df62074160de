"""The tables that the docs take from the code. Run as a module, it rewrites them."""

import re

from sendledger.adapters import Dialect
from sendledger.adapters.registry import list_adapter_types, load_adapter
from sendledger.domain.inbound.transitions import INBOUND
from sendledger.domain.job import JOB
from sendledger.domain.live.transitions import LIVE
from sendledger.domain.outbound.transitions import OUTBOUND
from tests.system.docs.option_tables import OPTION_TABLES
from tests.system.docs.pages import PAGES

REAL_SERVERS = {"irc": "a real IRC server", "matrix": "Synapse", "nostr": "a real relay", "qa": "itself"}
FEATURES = {
    "uploads": ("upload",),
    "media by URL": ("remote_url", "served_media"),
    "albums": ("album_limit",),
    "voice": ("voice",),
    "replies": ("reply",),
    "threads": ("topic", "native_thread"),
    "buttons": ("buttons",),
    "polls": ("polls",),
    "reactions": ("reactions",),
    "ephemeral": ("ephemeral",),
    "toasts": ("toasts",),
    "commands": ("commands",),
    "edits": ("edit",),
    "deletes": ("delete",),
    "native stream": ("native_stream",),
    "delivery reports": ("delivery_reports",),
}


def list_features(adapter):
    features = {label: any(getattr(adapter.capabilities, name) for name in names) for label, names in FEATURES.items()}
    features["mentions"] = type(adapter.dialect).mention_user is not Dialect.mention_user
    features["spoilers"] = "spoiler" in adapter.dialect.styles
    return [label for label, is_supported in features.items() if is_supported]


def render_channel_table():
    lines = ["| Type | Guarantee | Text limit | Features | Tested against |", "|---|---|---|---|---|"]
    for name in list_adapter_types():
        adapter = load_adapter(name)
        capabilities, features = adapter.capabilities, list_features(adapter)
        page = "testing.md" if name == "qa" else f"channels/{name}.md"
        limit = f"{capabilities.text_limit:,}{' bytes' if capabilities.text_unit == 'utf8' else ''}"
        tested = REAL_SERVERS.get(name, "a fake server")
        cells = [f"[`{name}`]({page})", f"`{capabilities.guarantee}`", limit, ", ".join(features) or "text", tested]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


SOURCES = {table.name: table.render_diagram for table in (OUTBOUND, INBOUND, LIVE, JOB)}
SOURCES["channels"] = render_channel_table
SOURCES |= OPTION_TABLES
SECTION = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerated(text):
    return SECTION.sub(lambda found: f"{found[1]}{SOURCES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text(encoding="utf-8")), encoding="utf-8")
