"""Renders the option tables from the docstrings of `AdapterOptions` and the defaults of `ChannelOptions`."""

import ast
import inspect
import json
from functools import partial

from sendledger.adapters import AdapterOptions, ChannelOptions


def read_descriptions():
    """Return each option's docstring by name, in the order of declaration. Raise if an option has none."""
    _, *statements = ast.parse(inspect.getsource(AdapterOptions)).body[0].body
    pairs = zip(statements[::2], statements[1::2], strict=True)
    return {field.target.id: " ".join(docstring.value.value.split()) for field, docstring in pairs}


def format_default(value):
    return "unset" if value is None else f"`{json.dumps(value).removesuffix('.0')}`"


def render_option_table(start_name, stop_name):
    descriptions, defaults = read_descriptions(), ChannelOptions()
    names = list(descriptions)
    start, stop = names.index(start_name), names.index(stop_name) if stop_name else None
    rows = [
        f"| `{name}` | {format_default(getattr(defaults, name))} | {descriptions[name].removesuffix('.')} |"
        for name in names[start:stop]
    ]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


OPTION_TABLES = {
    "sending_options": partial(render_option_table, "on_unknown", "public_url"),
    "reply_options": partial(render_option_table, "public_url", "ack"),
    "receiving_options": partial(render_option_table, "ack", None),
}
