import json

import pytest
from aiohttp import ClientPayloadError

from sendledger import StoreUnavailable
from sendledger.messages.admin import sender_export
from tests.ops.web.clients import READ_TOKEN, build_auth_header

PATH = "/api/v1/export"


@pytest.fixture(autouse=True)
async def send_messages(worker):
    for name in ("ann", "bob"):
        await worker.send(f"qa:{name}", f"Hello {name}")


async def test_api_exports_one_persons_data(client):
    response = await client.get(PATH, params={"sender": "qa:ann"}, headers=build_auth_header(READ_TOKEN))
    assert (response.status, response.headers["Content-Type"]) == (200, "application/jsonl; charset=utf-8")
    assert [json.loads(line)["text"] for line in response.text.splitlines()] == ["Hello ann"]
    assert (await client.get(PATH)).status == 401
    for params in ({"sender": "ann"}, {"format": "xml"}, {"user": "ann"}):
        assert (await client.get(PATH, params=params, headers=build_auth_header())).status == 422


async def test_console_downloads_an_export_after_sign_in(client):
    params = {"sender": "qa:bob", "format": "csv"}
    assert "Hello" not in (await client.get("/export", params=params)).text
    response = await (await client.sign_in(READ_TOKEN)).get("/export", params=params)
    assert response.headers["Content-Disposition"] == 'attachment; filename="export.csv"'
    assert ("Hello bob" in response.text, "Hello ann" in response.text) == (True, False)


async def test_truncated_export_is_an_error_for_the_client(client, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("the connection was lost")

    monkeypatch.setattr(sender_export, "format_page", fail)
    with pytest.raises(ClientPayloadError):
        await client.get(PATH, params={"sender": "qa:ann", "format": "csv"}, headers=build_auth_header())


async def test_head_request_does_not_run_an_export(client):
    await client.sign_in(READ_TOKEN)
    for path in (PATH, "/export"):
        assert (await client.request("HEAD", path, headers=build_auth_header(READ_TOKEN))).status == 405
