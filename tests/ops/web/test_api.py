import asyncio
import json
from base64 import b64encode

import pytest
from jsonschema import Draft202012Validator

from sendledger.ops.web import api as ledger_api
from sendledger.ops.web import event_api, message_api
from sendledger.ops.web.middleware import MAX_BODY_BYTES
from tests.ops.web.clients import (
    MESSAGES_PATH,
    READ_TOKEN,
    TOKEN,
    build_auth_header,
    create_failed_message,
    create_held_message,
)
from tests.support.engines import create_qa
from tests.support.wait import wait_until

HELLO = {"to": "qa:ann", "text": "Hello"}


class ValidatingClient:
    """Validates every response against the server's own OpenAPI description."""

    def __init__(self, client, description):
        self._client, self.description = client, description

    async def call(self, method, path, id="", token=TOKEN, headers=None, **options):
        headers = build_auth_header(token) | (headers or {})
        response = await self._client.request(method, path.format(id=id), headers=headers, **options)
        body = json.loads(response.text)
        self.validate_body(self.description["paths"][path][method.lower()]["responses"][str(response.status)], body)
        return response.status, body

    def validate_body(self, operation, body):
        schema = operation["content"]["application/json"]["schema"]
        Draft202012Validator(schema | {"components": self.description["components"]}).validate(body)

    async def send(self, body=HELLO, key="k", wait=0, **options):
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Idempotency-Key": key} if key else {}
        return await self.call("POST", MESSAGES_PATH, data=data, headers=headers, params={"wait": wait}, **options)


async def create_validating_client(client):
    return ValidatingClient(
        client, json.loads((await client.get("/api/v1/openapi.json", headers=build_auth_header())).text)
    )


@pytest.fixture
async def api(client):
    return await create_validating_client(client)


async def test_openapi_lists_every_json_endpoint(api):
    routes = [*ledger_api.routes, *message_api.routes, *event_api.routes]
    served = {(route.method.lower(), route.path.replace(":[^/]+", "")) for route in routes}
    listed = {(name, path) for path, item in api.description["paths"].items() for name in item.keys() - {"parameters"}}
    assert served - listed == {("get", "/metrics"), ("get", "/api/v1/openapi.json")}
    assert listed <= served


async def test_concurrent_requests_with_one_key_send_once(api, worker, platform):
    responses = await asyncio.gather(*(api.send(wait=30) for _ in range(10)))
    (shown,) = platform.shown()
    assert all(response == responses[0] for response in responses)
    assert (responses[0][0], responses[0][1]["outcome"], responses[0][1]["platform_ids"]) == (200, "sent", [shown.id])
    assert (await api.send(HELLO | {"text": "Other"}))[0] == 409
    assert await worker.state.counts() == {"sent": 1}


async def test_message_accepted_without_a_worker_is_sent_later(api, start):
    status, result = await api.send(wait=0.05)
    assert (status, result["outcome"]) == (202, "queued")
    await start(channel := create_qa())
    assert await wait_until(channel.platform.texts) == ["Hello"]


async def test_server_sends_with_the_work_option(serve):
    api = await create_validating_client(await serve(work=True))
    assert (await api.send(wait=30))[1]["outcome"] == "sent"


async def test_options_reach_the_platform_and_are_returned(api, platform):
    file = {"data": b64encode(b"1,2").decode(), "name": "a.csv"}
    body = HELLO | {"silent": True, "tags": ["t"], "attachments": [file], "buttons": [[{"label": "Yes"}]]}
    api.validate_body(api.description["paths"][MESSAGES_PATH]["post"]["requestBody"], body)
    _, result = await api.send(body, wait=30)
    (shown,) = platform.shown()
    assert (shown.data, shown.silent, shown.buttons[0][0].label) == (b"1,2", True, "Yes")
    _, message = await api.call("GET", MESSAGES_PATH + "/{id}", result["id"], READ_TOKEN)
    assert (message["text"], message["tags"], message["result"]) == ("Hello", ["t", "by:ops"], result)


@pytest.mark.parametrize(("options", "expected"), [({}, None), ({"attach_images": True}, "https://a.invalid/a.png")])
async def test_image_is_attached_only_with_attach_images(api, platform, options, expected):
    body = HELLO | {"text": "See ![chart](https://a.invalid/a.png)"} | options
    api.validate_body(api.description["paths"][MESSAGES_PATH]["post"]["requestBody"], body)
    await api.send(body, wait=30)
    assert [shown.file for shown in platform.shown()] == [expected]


async def test_invalid_request_names_the_cause_and_records_nothing(api):
    for options, status, fragment in [
        ({"key": None}, 400, "Idempotency-Key"),
        ({"body": b"{"}, 400, "not JSON"),
        ({"body": b'{"to": "\xff"}'}, 400, "not JSON"),
        ({"token": "wrong"}, 401, "token"),
        ({"token": READ_TOKEN}, 403, "read-only"),
        ({"body": HELLO | {"text": "x" * MAX_BODY_BYTES}}, 413, str(MAX_BODY_BYTES)),
        ({"body": HELLO | {"text": "x" * (1 << 20) + "x"}}, 422, "1 MiB"),
        ({"body": HELLO | {"txt": ""}}, 422, "txt"),
        ({"body": {"to": "qb:ann"}}, 422, "unknown channel"),
        ({"body": HELLO | {"tags": ["by:someone-else"]}}, 422, "by:"),
        ({"body": HELLO | {"attachments": [{"url": "notes.txt"}]}}, 422, "not an http"),
        ({"body": HELLO | {"attachments": [{}]}}, 422, "url or data"),
        ({"body": HELLO | {"send_at": "2030-01-01T00:00:00"}}, 422, "timezone"),
        ({"key": "k" * 513}, 422, "512"),
        ({"wait": 61}, 422, "wait"),
    ]:
        actual_status, body = await api.send(**options)
        assert (actual_status, fragment in body["error"]) == (status, True), body
    assert (await api.call("GET", MESSAGES_PATH))[1] == {"messages": [], "next": None}
    assert (await api.call("GET", MESSAGES_PATH + "/{id}", "k"))[0] == 404


@pytest.mark.parametrize("order", ["oldest", "newest"])
async def test_search_paginates(api, worker, order):
    ids = [(await worker.send("qa:ann", "Hi", tags=["odd"] * (number % 2))).id for number in range(8)][1::2]
    listed_ids, query = [], {"tag": "odd", "limit": 2, "order": order, "since": "2020-01-01T00:00:00Z"}
    for _ in range(2):
        _, page = await api.call("GET", MESSAGES_PATH, params=query)
        listed_ids += [summary["id"] for summary in page["messages"]]
        query["cursor"] = page["next"]
    assert (listed_ids, page["next"]) == (ids if order == "oldest" else ids[::-1], None)
    for query in ({"tga": "odd"}, [("status", "sent"), ("status", "failed")]):
        assert (await api.call("GET", MESSAGES_PATH, params=query))[0] == 422


async def test_search_takes_text_and_outcome_filters(api, worker):
    ids = [(await worker.send("qa:ann", text)).id for text in ("Your refund is ready", "Is your refund ready?")]
    query = {"text": '"refund is"', "outcome": "sent", "outcome_since": "2020-01-01T00:00:00Z"}
    _, page = await api.call("GET", MESSAGES_PATH, params=query)
    assert [summary["id"] for summary in page["messages"]] == ids[:1]
    for query in ({"text": "*"}, {"sender": "ann"}, {"outcome": "pending"}):
        assert (await api.call("GET", MESSAGES_PATH, params=query))[0] == 422


async def test_key_with_braces_is_found(api, worker):
    sent = await worker.send("qa:ann", "Hi", key="{x}")
    assert (await api.call("GET", MESSAGES_PATH + "/{id}", "{x}"))[1]["id"] == sent.id


async def test_state_and_history_match_the_openapi_schema(api, worker, platform):
    (inbound,) = await worker.receive("qa", platform.say("ann", "Hello").raw)
    ids = [inbound.id, await create_held_message(worker), await create_failed_message(worker)]
    await worker.state.cancel(ids[-1], by="ops")
    for id in ids:
        _, message = await api.call("GET", MESSAGES_PATH + "/{id}", id)
        _, history = await api.call("GET", MESSAGES_PATH + "/{id}/history", id)
        assert history["events"][-1]["status"] == message["status"]
    assert [event["type"] for event in history["events"] if event["by"] == "ops"] == ["cancelled"]
    assert (await api.call("GET", "/health"))[0] == 200
