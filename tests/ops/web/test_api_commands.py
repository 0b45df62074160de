import asyncio
import threading
from datetime import timedelta

import pytest

from sendledger.projections import listing
from sendledger.store.async_event_store import ADMIN_THREAD_COUNT
from tests.ops.web.clients import MESSAGES_PATH, build_auth_header, create_failed_message, create_held_message
from tests.ops.web.test_api import HELLO, create_validating_client
from tests.support.engines import create_qa
from tests.support.wait import wait_for_status, wait_until

MESSAGE_PATH = MESSAGES_PATH + "/{id}"


@pytest.fixture
async def api(client):
    return await create_validating_client(client)


async def revise(api, method, id, key, wait=30, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return await api.call(method, MESSAGE_PATH, id, headers=headers, params={"wait": wait}, json=body or None)


async def test_repeated_edit_and_delete_take_effect_once(api, worker, platform):
    _, sent = await api.send(wait=30)
    first_edit = await revise(api, "PATCH", sent["id"], "edit-1", text="One")
    assert (first_edit[0], first_edit[1]["outcome"]) == (200, "sent")
    await revise(api, "PATCH", "k", "edit-2", text="Two", buttons=[[{"label": "Yes"}]])
    assert await revise(api, "PATCH", sent["id"], "edit-1", text="One") == first_edit
    assert [(shown.text, shown.buttons[0][0].label) for shown in platform.shown()] == [("Two", "Yes")]
    assert await revise(api, "DELETE", "k", "delete") == await revise(api, "DELETE", sent["id"], "delete")
    assert (platform.texts(), await worker.state.counts()) == ([], {"sent": 4})
    assert (await api.call("GET", MESSAGE_PATH, "k"))[1]["revision"]["action"] == "delete"
    assert (await api.call("GET", MESSAGE_PATH, "delete"))[1]["tags"] == ["by:ops"]


async def test_edit_accepted_without_a_worker_is_applied_later(api, start):
    await api.send()
    assert (await revise(api, "PATCH", "k", "edit", wait=0, text="Edited"))[0] == 202
    await start(channel := create_qa())
    await wait_until(lambda: channel.platform.texts() == ["Edited"])


async def test_invalid_revision_records_nothing(api, worker, platform):
    erased = await worker.send("qa:bob", "Private")
    await worker.state.erase("qa:bob")
    await api.send(wait=30)
    for method, id, key, body, expected_status in [
        ("PATCH", "k", None, {"text": "New"}, 400),
        ("DELETE", "k", None, {}, 400),
        ("DELETE", "missing", "other", {}, 404),
        ("PATCH", "k", "k", {"text": "New"}, 409),
        ("DELETE", "k", "k", {}, 409),
        ("DELETE", erased.id, "other", {}, 410),
        ("PATCH", "k", "other", {"text": " "}, 422),
        ("PATCH", "k", "other", {"text": "New", "to": "qa:bob"}, 422),
    ]:
        assert (await revise(api, method, id, key, **body))[0] == expected_status, (method, id, key, body)
    assert await worker.state.counts() == {"sent": 1, "erased": 1}


async def test_cancel_is_idempotent_and_names_the_actor(api, worker):
    scheduled = await worker.enqueue("qa:ann", "Later", send_at=timedelta(days=1))
    for _ in range(2):
        status, message = await api.call("POST", MESSAGE_PATH + "/cancel", scheduled.id)
        assert (status, message["status"]) == (200, "cancelled")
    assert [step.by for step in (await worker.state.timeline(scheduled.id)).steps if step.by] == ["ops (api)"]
    await api.send(wait=30)
    assert (await api.call("POST", MESSAGE_PATH + "/cancel", "k"))[0] == 409


async def test_command_with_an_unknown_field_or_parameter_changes_nothing(api, worker):
    await worker.enqueue("qa:ann", "Later", key="k", send_at=timedelta(days=1))
    status, body = await revise(api, "DELETE", "k", "other", send_at="2100-01-01T00:00:00Z")
    assert status == 422 and "send_at" in body["error"]
    for command in ("cancel", "retry", "resolve"):
        fields = {"sent": True, "attempt": 1} if command == "resolve" else {}
        for arguments in ({"json": fields, "params": {"dry_run": "true"}}, {"json": fields | {"dry_run": True}}):
            status, body = await api.call("POST", f"{MESSAGE_PATH}/{command}", "k", **arguments)
            assert status == 422 and "dry_run" in body["error"]
    assert await worker.state.counts() == {"pending": 1}


async def test_retry_sends_a_failed_message_once(api, worker, platform):
    id = await create_failed_message(worker)
    assert (await api.call("POST", MESSAGE_PATH + "/retry", id))[0] == 200
    await wait_for_status(worker, id, "sent")
    assert (await api.call("POST", MESSAGE_PATH + "/retry", id))[0] == 409
    assert platform.texts() == ["Rejected"]


@pytest.mark.parametrize(
    ("body", "expected_texts"), [({"sent": True, "platform_id": "77"}, []), ({"sent": False}, ["Unconfirmed"])]
)
async def test_resolve_applies_only_to_the_named_attempt(api, worker, platform, body, expected_texts):
    id, path = await create_held_message(worker), MESSAGE_PATH + "/resolve"
    assert (await api.call("POST", path, id, json=body))[0] == 422
    assert (await api.call("POST", path, id, json={"sent": False, "attempt": 1, "platform_id": "77"}))[0] == 422
    assert (await api.call("POST", path, id, json=body | {"attempt": 2}))[0] == 409
    assert (await api.call("POST", path, id, json=body | {"attempt": 1}))[0] == 200
    state = await wait_for_status(worker, id, "sent")
    assert (platform.texts(), state.receipt.primary_id == "77") == (expected_texts, body["sent"])
    assert (await api.call("POST", path, id, json=body | {"attempt": 1}))[0] == 409


@pytest.mark.parametrize("work", [True, False])
@pytest.mark.parametrize("path", [MESSAGES_PATH, "/api/v1/export"])
async def test_scans_delay_no_send_lookup_or_event(serve, start, monkeypatch, path, work):
    client, search, blocked_queries, release = await serve(work=work), listing.search, [], threading.Event()
    api = await create_validating_client(client)
    if not work:
        await start(create_qa())

    def block_scan(session, query):
        if query.tag == "slow":
            blocked_queries.append(query)
            release.wait()
        return search(session, query)

    monkeypatch.setattr(listing, "search", block_scan)
    scans = asyncio.gather(*(client.get(f"{path}?tag=slow", headers=build_auth_header()) for _ in range(8)))
    try:
        await wait_until(lambda: len(blocked_queries) == ADMIN_THREAD_COUNT)
        async with asyncio.timeout(30), client.open_stream() as stream:
            assert (await api.send(HELLO, wait=30))[1]["outcome"] == "sent"
            assert (await revise(api, "PATCH", "k", "edit", text="Edited"))[1]["outcome"] == "sent"
            assert (await api.call("GET", MESSAGE_PATH, "k"))[1]["revision"]["text"] == "Edited"
            assert (await api.call("GET", MESSAGE_PATH + "/history", "k"))[0] == 200
            await stream.read_until(key="edit", outcome="sent")
    finally:
        release.set()
        assert {response.status for response in await scans} == {200}
