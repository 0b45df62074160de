"""Reads a request's fields, which are strings in a form and typed values in JSON."""

from typing import NamedTuple

import msgspec


class ApiError(Exception):
    def __init__(self, code, description, **parameters):
        super().__init__(description)
        self.code = code
        self.body = {"ok": False, "error_code": code, "description": description}
        if parameters:
            self.body["parameters"] = parameters


class File(NamedTuple):
    name: str
    content: bytes


def create_bad_request(description, **parameters):
    return ApiError(400, f"Bad Request: {description}", **parameters)


def read_integer(fields, name, default=0):
    try:
        return int(fields.get(name, default))
    except TypeError, ValueError:
        return default


def read_flag(fields, name, default=False):
    return str(fields.get(name, default)).lower() in ("true", "yes", "1")


def read_json_field(fields, name, kind=dict):
    value = fields.get(name)
    try:
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError:
        raise create_bad_request(f"can't parse {name} JSON object") from None
    if value is not None and not isinstance(value, kind):
        raise create_bad_request(f"can't parse {name} JSON object")
    return value
