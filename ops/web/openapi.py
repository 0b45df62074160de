"""The OpenAPI description of the HTTP API."""

from functools import cache

import msgspec

from ...domain.limits import MAX_NAME_LENGTH, MIB
from ...domain.value import Json
from . import schemas
from .middleware import MAX_BODY_BYTES

MESSAGES_PATH = "/api/v1/messages"
CHECKPOINT_PATH = "/api/v1/checkpoint"
VERIFICATION_PATH = "/api/v1/verification"
STATS_PATH = "/api/v1/stats"
EXPORT_PATH = "/api/v1/export"
EVENTS_PATH = "/api/v1/events"
KEY_HEADER = "Idempotency-Key"
LAST_EVENT_HEADER = "Last-Event-ID"
EVENT_STREAM_TYPE = "text/event-stream"

_REFERENCE = "#/components/schemas/{name}"
_BODIES = (
    schemas.NewMessage,
    schemas.Edit,
    schemas.Resolution,
    schemas.MessageEvents,
    schemas.Result,
    schemas.Message,
    schemas.Matches,
    schemas.History,
    schemas.Checkpoint,
    schemas.Verification,
    schemas.Report,
    schemas.Health,
    schemas.Error,
)
_ERRORS = {
    400: "The body is not JSON, or the key is missing",
    401: "The token is missing or invalid",
    403: "The token is read-only, or is limited to other channels",
    404: "No message has this id or key",
    409: "The request conflicts with the key's first use, the message's status or the positions in the log",
    410: "The message was erased or pruned",
    413: f"The body is over {MAX_BODY_BYTES // MIB} MiB",
    422: "A field is invalid. Nothing was recorded",
    429: "Another verification is running, or the token has too many streams",
    503: "The database or the channel's configuration cannot be used. Repeat the request with the same key",
}
_ID_PARAMETER = {
    "name": "id",
    "in": "path",
    "required": True,
    "description": "An id, or a key",
    "schema": {"type": "string"},
}
_KEY_PARAMETER = {
    "name": KEY_HEADER,
    "in": "header",
    "required": True,
    "description": "The same key and address again return the first message's result, and send nothing",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_NAME_LENGTH},
}


@cache
def build_description() -> Json:
    _, components = msgspec.json.schema_components(_BODIES, ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {"title": "sendledger", "version": "1"},
        "security": [{"token": []}],
        "paths": _build_paths(),
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _build_paths() -> Json:
    send = _build_submission("send", "Send a message") | _build_request_body(schemas.NewMessage)
    edit = _build_submission("edit", "Edit a message", 404, 410) | _build_request_body(schemas.Edit)
    delete = _build_submission("delete", "Delete a message from its chat", 404, 410)
    command_errors = (400, 404, 409, 410, 413, 422)
    cancel = _build_operation("cancel", "Cancel a message that is not sent", schemas.Message, *command_errors)
    retry = _build_operation("retry", "Queue a failed message again", schemas.Message, *command_errors)
    resolve = _build_operation("resolve", "Resolve an unknown outcome", schemas.Message, *command_errors)
    resolve |= _build_request_body(schemas.Resolution)
    events = _build_operation("events", "Page or stream the messages' events", schemas.MessageEvents, 409, 422, 429)
    events["parameters"] = [*_build_parameters(schemas.EventQuery), *_build_parameters(schemas.EventHeaders, "header")]
    events["responses"]["200"]["content"][EVENT_STREAM_TYPE] = {
        "schema": {"type": "string", "description": "Each event's `data` is a MessageEvent, and its `id` the position"}
    }
    search = _build_operation("search", "Search messages", schemas.Matches, 422)
    search["parameters"] = _build_parameters(schemas.SearchQuery)
    get = _build_operation("get", "Get a message", schemas.Message, 404, 410, 422)
    history = _build_operation("history", "Get a message's events", schemas.History, 404, 422)
    checkpoint = _build_operation("checkpoint", "Get a digest of the whole history", schemas.Checkpoint)
    verify = _build_operation("verify", "Check that the history is unchanged", schemas.Verification, 422, 429)
    verify["parameters"] = _build_parameters(schemas.VerificationQuery)
    stats = _build_operation("stats", "Count outcomes, and get delay percentiles", schemas.Report, 422)
    stats["parameters"] = _build_parameters(schemas.StatsQuery)
    export = _build_operation("export", "Export messages, or with `sender` one person's data", schemas.Error, 422)
    export["parameters"] = _build_parameters(schemas.ExportQuery)
    export["responses"]["200"]["content"] = {
        name: {"schema": {"type": "string"}} for name in schemas.EXPORT_CONTENT_TYPES.values()
    }
    health = _build_operation("health", "Get the health of each channel", schemas.Health)
    health["responses"]["503"] = _build_response("A channel or the database has failed", schemas.Health, schemas.Error)
    return {
        MESSAGES_PATH: {"post": send, "get": search},
        f"{MESSAGES_PATH}/{{id}}": {"parameters": [_ID_PARAMETER], "get": get, "patch": edit, "delete": delete},
        f"{MESSAGES_PATH}/{{id}}/cancel": {"parameters": [_ID_PARAMETER], "post": cancel},
        f"{MESSAGES_PATH}/{{id}}/retry": {"parameters": [_ID_PARAMETER], "post": retry},
        f"{MESSAGES_PATH}/{{id}}/resolve": {"parameters": [_ID_PARAMETER], "post": resolve},
        f"{MESSAGES_PATH}/{{id}}/history": {"parameters": [_ID_PARAMETER], "get": history},
        EVENTS_PATH: {"get": events},
        CHECKPOINT_PATH: {"get": checkpoint},
        VERIFICATION_PATH: {"get": verify},
        STATS_PATH: {"get": stats},
        EXPORT_PATH: {"get": export},
        "/health": {"get": health},
    }


def _build_operation(name: str, summary: str, body: type, *errors: int) -> Json:
    responses = {"200": _build_response("Success", body)}
    responses |= {str(code): _build_response(_ERRORS[code], schemas.Error) for code in sorted({401, 403, 503, *errors})}
    return {"operationId": name, "summary": summary, "responses": responses}


def _build_submission(name: str, summary: str, *errors: int) -> Json:
    operation = _build_operation(name, summary, schemas.Result, 400, 409, 413, 422, *errors)
    operation["parameters"] = [_KEY_PARAMETER, *_build_parameters(schemas.SendQuery)]
    operation["responses"]["202"] = _build_response("On disk, and still to be sent", schemas.Result)
    return operation


def _build_request_body(body: type) -> Json:
    return {"requestBody": {"required": True, "content": _build_content(body)}}


def _build_parameters(fields: type, location: str = "query") -> list[Json]:
    _, components = msgspec.json.schema_components([fields])
    properties = components[fields.__name__]["properties"]
    return [{"name": name, "in": location, "schema": _widen_schema(schema)} for name, schema in properties.items()]


def _widen_schema(schema: Json) -> Json:
    """Add what `parse_fields` also accepts: an empty value, which counts as absent, and a time in Unix seconds."""
    annotations = {name: value for name, value in schema.items() if name in ("description", "default")}
    options = schema.get("anyOf") or [{name: schema[name] for name in schema if name not in annotations}]
    if any(option.get("format") == "date-time" for option in options):
        options = [*options, {"type": "number", "description": "Unix seconds"}]
    return annotations | {"anyOf": [*options, {"type": "string", "maxLength": 0}]}


def _build_response(description: str, *bodies: type) -> Json:
    return {"description": description, "content": _build_content(*bodies)}


def _build_content(*bodies: type) -> Json:
    references = [{"$ref": _REFERENCE.format(name=body.__name__)} for body in bodies]
    return {"application/json": {"schema": references[0] if len(bodies) == 1 else {"anyOf": references}}}
