"""A token that is limited to channels can neither read, change nor detect anything on another channel."""

import json

import pytest
from sqlalchemy import create_engine

from sendledger import Messages
from sendledger.domain.relation import Followup, Reply
from sendledger.messages.admin import message_events
from tests.ops.web.clients import EVENTS_PATH, MESSAGES_PATH, TENANT_TOKEN, build_auth_header, create_failed_message
from tests.ops.web.test_api import create_validating_client
from tests.ops.web.test_auth import ROUTES
from tests.ops.web.test_events import read_all_events
from tests.support.engines import create_qa

CHANNELS = ("acme", "acme-alerts", "qa")
HEADERS = build_auth_header(TENANT_TOKEN) | {"Idempotency-Key": "new"}
BODIES = {"PATCH": {"text": "Changed"}, "resolve": {"sent": True, "attempt": 1}}


@pytest.fixture
async def worker(database_url):
    async with Messages(database_url, {name: create_qa() for name in CHANNELS}) as messages:
        yield messages


@pytest.fixture
async def client(serve):
    return await serve({name: {"type": "qa"} for name in CHANNELS})


async def get_json(client, path):
    response = await client.get(path, headers=HEADERS)
    assert response.status == 200, response
    return json.loads(response.text)


@pytest.mark.both_databases
async def test_message_of_another_channel_is_reported_as_missing(client, worker):
    failed_id = await create_failed_message(worker, key="other-key")
    erased = await worker.send("qa:bob", "Hi")
    await worker.state.erase("qa:bob")
    routes = [(method, path) for method, path in ROUTES if path.startswith(f"{MESSAGES_PATH}/")]
    assert len(routes) == 7
    for method, path in routes:
        responses, body = set(), BODIES.get(method) or BODIES.get(path.rpartition("/")[2])
        for name in (failed_id, "other-key", erased.id, "missing"):
            response = await client.request(method, path.format(id=name), headers=HEADERS, json=body)
            responses.add((response.status, response.text.replace(name, "NAME")))
        assert responses == {(404, """{"error":"no message has the id or key 'NAME'"}""")}, path
    assert await worker.state.counts() == {"failed": 1, "erased": 1}


async def test_another_channel_is_indistinguishable_from_an_unknown_one(client, worker):
    await worker.send("qa:ann", "Hi")
    queries = [f"{path}?channel={{}}" for path in (MESSAGES_PATH, EVENTS_PATH, "/api/v1/stats", "/api/v1/export")]
    queries += [f"{path}?{name}={{}}:ann" for path in (MESSAGES_PATH, "/api/v1/export") for name in ("to", "sender")]
    for channel in ("qa", "missing"):
        responses = [await client.get(query.format(channel), headers=HEADERS) for query in queries]
        responses.append(await client.request("POST", MESSAGES_PATH, headers=HEADERS, json={"to": f"{channel}:ann"}))
        expected = (403, f"""{{"error":"this token has no access to the channel '{channel}'"}}""")
        assert {(response.status, response.text) for response in responses} == {expected}
    for name in ("to", "sender"):
        assert (await client.get(f"{MESSAGES_PATH}?{name}=ann", headers=HEADERS)).status == 422
    response = await client.request("POST", MESSAGES_PATH, headers=HEADERS, json={"to": "unconfigured:ann"})
    assert (response.status, response.text.endswith('choose from acme, acme-alerts"}')) == (422, True)


@pytest.mark.both_databases
async def test_lists_reports_exports_and_events_cover_only_its_channels(client, worker, monkeypatch):
    monkeypatch.setattr(message_events, "MAX_SCANNED_POSITIONS", 3)
    async with client.open_stream(TENANT_TOKEN) as stream:
        ids = [(await worker.send(f"{name}:ann", "Refund", key="k", tags=["t"])).id for name in ("qa", *CHANNELS)][1:3]
        last_id = (await worker.send("acme:ann", "Refund", tags=["t"])).id
        streamed_events = await stream.read_until(id=last_id, type="acked")
    for query in ("", "text=refund", "tag=t", "outcome=sent", "status=sent"):
        page = await get_json(client, f"{MESSAGES_PATH}?order=oldest&limit=3&{query}")
        assert ([match["id"] for match in page["messages"]], page["next"]) == ([*ids, last_id], None), query
        export = await client.get(f"/api/v1/export?{query}", headers=HEADERS)
        assert [json.loads(line)["id"] for line in export.text.splitlines()] == [*ids, last_id]
    report = await get_json(client, "/api/v1/stats?by=channel")
    assert ([row["channel"] for row in report["rows"]], report["total"]["outcomes"]["sent"]) == ([*CHANNELS[:2]], 3)
    assert await read_all_events(client, TENANT_TOKEN, limit=2) == streamed_events
    assert {event["id"] for event in streamed_events} == {*ids, last_id}
    ambiguous = await client.get(f"{MESSAGES_PATH}/k", headers=HEADERS)
    assert (ambiguous.status, "qa:" in ambiguous.text) == (422, False)


async def test_key_of_another_channel_neither_collides_nor_is_ambiguous(client, worker):
    api = await create_validating_client(client)
    await worker.send("qa:ann", "Other tenant", key="k")
    status, result = await api.send({"to": "acme:ann", "text": "Own"}, key="k", wait=30, token=TENANT_TOKEN)
    assert (status, (await get_json(client, f"{MESSAGES_PATH}/k"))["id"]) == (200, result["id"])
    assert (await client.request("DELETE", f"{MESSAGES_PATH}/k?wait=30", headers=HEADERS)).status == 200
    assert [worker.channels[name].platform.texts() for name in ("acme", "qa")] == [[], ["Other tenant"]]


async def test_history_omits_linked_messages_of_other_channels(client, worker):
    cause = await worker.send("qa:ann", "Cause")
    own = await worker.send("acme:ann", "Own", relation=Followup("session", cause.id))
    replies = [await worker.send(f"{name}:ann", "Hi", relation=Followup("session", own.id)) for name in ("qa", "acme")]
    history = await get_json(client, f"{MESSAGES_PATH}/{own.id}/history")
    assert (history["cause"], [reply["id"] for reply in history["replies"]]) == (None, [replies[1].id])
    timeline = await worker.state.timeline(own.id)
    assert (timeline.cause.id, len(timeline.replies)) == (cause.id, 2)


async def test_staged_message_of_another_channel_is_hidden(client, database_url):
    producer, engine = Messages(database_url, {name: create_qa() for name in CHANNELS}), create_engine(database_url)
    with engine.begin() as connection:
        other, own = (producer.enqueue_sync(to, "Hi", key="k", connection=connection) for to in ("qa:ann", "acme:ann"))
    engine.dispose()
    assert [match["id"] for match in (await get_json(client, MESSAGES_PATH))["messages"]] == [own.id]
    assert (await get_json(client, f"{MESSAGES_PATH}/k"))["id"] == own.id
    assert (await client.get(f"{MESSAGES_PATH}/{other.id}", headers=HEADERS)).status == 404


async def test_export_of_a_person_omits_replies_on_other_channels(client, worker):
    (inbound,) = await worker.receive("acme", worker.channels["acme"].platform.say("ann", "Hello").raw)
    for name in ("acme", "qa"):
        await worker.send(f"{name}:ann", "Hi", relation=Reply(None, inbound.id))
    export = await client.get(f"/api/v1/export?sender=acme:{inbound.message.sender.id}", headers=HEADERS)
    assert [json.loads(line)["to"] for line in export.text.splitlines()] == ["acme:ann", "acme:ann"]


async def test_resources_of_the_whole_ledger_are_forbidden(client):
    for path in ("/api/v1/checkpoint", "/api/v1/verification", "/health", "/metrics"):
        assert (await client.get(path, headers=HEADERS)).status == 403, path
    response = await client.submit("/sign-in", token=TENANT_TOKEN)
    assert (response.status, "Set-Cookie" in response.headers) == (403, False)


async def test_key_cannot_block_a_broadcast(client, worker):
    own, headers = await worker.send("acme:ann", "Own"), HEADERS | {"Idempotency-Key": "broadcast:news"}
    responses = [
        await client.request("POST", MESSAGES_PATH, headers=headers, json={"to": "acme:ann", "text": "Hi"}),
        await client.request("DELETE", f"{MESSAGES_PATH}/{own.id}", headers=headers),
    ]
    assert (await worker.broadcast(["acme:ann", "qa:ann"], "News", key="news")).total == 2
    assert {(response.status, "'broadcast:news'" in response.text) for response in responses} == {(422, True)}


async def test_fields_that_name_a_message_of_another_channel_do_not_reach_it(client, worker):
    other = await worker.send("qa:ann", "Other tenant", key="k", tags=["t"])
    for name in (other.id, "k", other.receipt.primary_id):
        body = {"to": "acme:ann", "text": "Own", "reply_to": name, "tags": ["t", name]}
        headers = HEADERS | {"Idempotency-Key": name}
        own_id = json.loads((await client.request("POST", MESSAGES_PATH, headers=headers, json=body)).text)["id"]
        assert (await get_json(client, f"{MESSAGES_PATH}/{name}"))["id"] == own_id
        assert (await get_json(client, f"{MESSAGES_PATH}/{own_id}/history"))["cause"] is None
    for query in ("tag=t", "key=k", f"platform_id={other.receipt.primary_id}", "text=tenant"):
        assert "qa:ann" not in json.dumps(await get_json(client, f"{MESSAGES_PATH}?{query}")), query
    assert (await worker.state.timeline(other.id)).replies == []
