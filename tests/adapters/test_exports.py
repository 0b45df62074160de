"""An adapter author can import each type of the adapter interface from `sendledger.adapters`."""

import builtins
import re
import subprocess
import sys
import typing
from annotationlib import Format, get_annotations
from inspect import isfunction

import pytest

from sendledger import adapters

INTERFACES = ["Adapter", "Dialect", "Http", "Inbox", "NativeStream", "Receiver", "Response"]
CONSTRUCTED_VALUES = ["Attachment", "Body", "Capabilities", "Incoming", "ReceiptPart", "Target", "Verdict"]
FOREIGN_NAMES = {"URL", "T", *dir(builtins), *dir(typing)}


def collect_type_names(cls):
    """Return the capitalized, unqualified names in the annotations of the public members and the constructor."""
    members = {name: member for name, member in vars(cls).items() if name == "__init__" or not name.startswith("_")}
    owners = [cls, *filter(isfunction, members.values())]
    source = " ".join(" ".join(get_annotations(owner, format=Format.STRING).values()) for owner in owners)
    return set(re.findall(r"(?<![\w.])[A-Z]\w*", source))


@pytest.mark.parametrize("name", INTERFACES + CONSTRUCTED_VALUES)
def test_types_in_signatures_are_exported(name):
    assert collect_type_names(getattr(adapters, name)) - FOREIGN_NAMES - set(adapters.__all__) == set()


def test_import_does_not_load_aiohttp_until_http_is_used():
    program = """
import sys
from sendledger.adapters import Adapter
assert "aiohttp" not in sys.modules
from sendledger.adapters import *
assert Http is sys.modules["sendledger.adapters.http"].Http
"""
    subprocess.run([sys.executable, "-c", program], check=True)
