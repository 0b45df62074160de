"""Describes a simulated crash by the lines of the bot's code, and by the labels of `sendledger history`."""

import asyncio
import linecache
import sysconfig
from itertools import groupby
from pathlib import Path
from types import FrameType

from ...messages.admin.event_labels import get_label
from ..simulation.loop import Process

_AGGREGATE_NAMES = {"outbound": "an outgoing message", "inbound": "an incoming event", "channel": "the channel"}
_LIBRARY_DIRECTORIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def describe_boundary(name: str) -> str:
    """Return the boundary `name` with a label in place of each event type."""
    side, separator, topics = name.partition(" the commit of ")
    if not separator:
        return name
    groups = []
    for aggregate, group in groupby(topics.split(", "), lambda topic: topic.partition(".")[0]):
        labels = ", ".join(f'"{get_label(topic)}"' for topic in group)
        groups.append(f"{labels} for {_AGGREGATE_NAMES.get(aggregate, 'a message')}")
    return f"{side} the ledger recorded {', and '.join(groups)}"


def list_source_locations(process: Process) -> list[str]:
    """Return the innermost line of the application's code in each unfinished task of the killed `process`."""
    locations = []
    for graph in filter(None, map(asyncio.capture_call_graph, process.tasks)):
        if frames := [entry.frame for entry in graph.call_stack if _is_application_frame(entry.frame)]:
            path, line_number = frames[0].f_code.co_filename, frames[0].f_lineno
            locations.append(f"{Path(path).name}:{line_number}: {linecache.getline(path, line_number).strip()}")
    return list(dict.fromkeys(locations))


def _is_application_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package != "sendledger" and not frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES)
