import logging
import re
import signal
import subprocess
import sys
from datetime import timedelta
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from sendledger import Messages
from sendledger.domain.errors import InvalidConfig
from sendledger.messages.config import TokenSettings, load_config
from sendledger.ops.web import actions, api, auth, event_api, export, integrity, message_api, pages, send_form
from tests.ops.web.clients import MESSAGES_PATH, READ_TOKEN, TOKEN, build_auth_header, create_failed_message
from tests.support.engines import create_qa

RETRY = {"command": "retry", "version": "4"}
ROUTES = [
    (route.method, route.path.replace(":[^/]+", ""))
    for module in (pages, actions, send_form, integrity, export, api, message_api, event_api)
    for route in module.routes
]


@pytest.mark.parametrize(
    "headers", [{}, build_auth_header("wrong"), build_auth_header(""), {"Cookie": f"sendledger={TOKEN}"}]
)
async def test_every_route_requires_a_token(client, worker, headers):
    id = await create_failed_message(worker, "Private text")
    for method, path in ROUTES:
        response = await client.request(method, f"{path.format(id=id)}?token={TOKEN}", data=RETRY, headers=headers)
        assert (response.status, "Private" in response.text) == (401, False), path
    assert await worker.state.counts() == {"failed": 1}


async def test_read_only_token_cannot_write(client, worker):
    id = await create_failed_message(worker, "Private text")
    await client.sign_in(READ_TOKEN)
    page = await client.get(f"/messages/{id}")
    assert "Private text" in page.text and 'name="command"' not in page.text
    form = RETRY | {"csrf_token": client.csrf_token, "key": "k", "to": "qa:a", "text": "Hi"}
    for method, path in [(method, path) for method, path in ROUTES if method != "GET" and path != "/integrity"]:
        response = await client.request(method, path.format(id=id), headers=build_auth_header(READ_TOKEN), data=form)
        assert (response.status, "read-only" in response.text) == (403, True), path
    assert await worker.state.counts() == {"failed": 1}


async def test_cross_origin_form_is_rejected(client, worker):
    id = await create_failed_message(worker)
    await client.sign_in()
    for headers, fields in [
        ({}, {"csrf_token": ""}),
        ({"Origin": "http://other.example"}, {}),
        ({"Origin": "null"}, {}),
        ({"Sec-Fetch-Site": "same-site"}, {}),
    ]:
        assert (await client.submit(f"/messages/{id}", headers, **RETRY, **fields)).status == 403
    assert (await client.get(MESSAGES_PATH)).status == 401
    assert await worker.state.counts() == {"failed": 1}
    retry = RETRY | {"version": (await client.get(f"/messages/{id}")).get_field("version")}
    assert (await client.submit(f"/messages/{id}", {"Origin": client.url}, **retry)).status == 303


async def test_unlisted_host_name_is_rejected(serve):
    client = await serve(hosts=["Ledger.example"])
    expected = {"rebound.example": 421, "[": 421, "ledger.example:443": 200, "localhost:1": 200, "[::1]:1": 200}
    assert {
        host: (await client.get(MESSAGES_PATH, headers=build_auth_header() | {"Host": host})).status
        for host in expected
    } == expected


@pytest.mark.parametrize(
    ("next_url", "expected_location"),
    [("/attention?status=failed",) * 2, ("//other.example", "/"), ("/\\other.example", "/")],
)
async def test_sign_in_redirects_only_to_local_paths(client, next_url, expected_location):
    response = await client.submit("/sign-in", token=TOKEN, next_url=next_url)
    assert response.headers["Location"] == expected_location
    assert "HttpOnly" in response.headers["Set-Cookie"]
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


async def test_session_expires(client, monkeypatch):
    monkeypatch.setattr(auth, "SESSION_SECONDS", 0)
    await client.submit("/sign-in", token=TOKEN)
    assert (await client.get("/")).status == 401


async def test_malformed_request_does_not_log_the_token(client, caplog):
    caplog.set_level(logging.DEBUG)
    assert (await client.get(MESSAGES_PATH, headers=build_auth_header(TOKEN + "x" * 9000))).status == 400
    assert TOKEN not in caplog.text


@pytest.mark.parametrize("setting", [TOKEN, "ops:short-one", f"ops:{TOKEN} ci:{TOKEN}"])
def test_invalid_token_setting_is_rejected_without_quoting_it(setting):
    with pytest.raises(InvalidConfig, match="SENDLEDGER_TOKENS: entry") as raised:
        auth.parse_tokens({"SENDLEDGER_TOKENS": setting})
    assert setting.rpartition(":")[2] not in str(raised.value)


def test_tokens_have_a_name_and_an_access_level():
    environment = {"SENDLEDGER_TOKENS": f"ops:{TOKEN}", "SENDLEDGER_READ_TOKENS": f" audit:{READ_TOKEN},"}
    assert auth.parse_tokens(environment) == {TOKEN: ("ops", True, None), READ_TOKEN: ("audit", False, None)}


def test_console_generates_a_token_and_needs_no_channel_secrets(tmp_path, monkeypatch):
    for name in (auth.TOKENS_VARIABLE, auth.READ_TOKENS_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "sendledger.toml").write_text('[channels.qa]\ntype = "qa"\nwebhook_secret = "${NEVER_SET}"')
    Messages(f"sqlite:///{tmp_path}/sendledger.db", {"qa": create_qa()}).enqueue_sync(
        "qa:ann", "Later", send_at=timedelta(days=1)
    )
    command = [sys.executable, "-m", "sendledger", "console", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, token = (process.stdout.readline().split()[-1] for _ in range(2))
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+", url)
            with build_opener(ProxyHandler({})).open(
                Request(f"{url}/health", headers=build_auth_header(token))
            ) as response:
                assert response.status == 200
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.communicate() == ("", "")
    assert process.returncode == 0


def test_invalid_token_is_disabled_without_affecting_the_others(caplog):
    shared_secret = "shared-token-0123456789"
    settings = {
        "acme": TokenSettings(TOKEN, frozenset(["qa"]), read_only=True),
        "short": TokenSettings("tiny-secret"),
        "os:root": TokenSettings("misnamed-token-0123456789"),
        "first": TokenSettings(shared_secret),
        "second": TokenSettings(shared_secret),
    }
    others = {READ_TOKEN: auth.Principal("audit", can_write=False)}
    assert auth.resolve_tokens(settings, others) == others | {TOKEN: ("acme", False, {"qa"})}
    assert re.findall(r"tokens\.(\S+): disabled", caplog.text) == ["short", "os:root", "second"]
    assert "tiny-secret" not in caplog.text and shared_secret not in caplog.text


@pytest.mark.parametrize(
    ("setting", "fragment"),
    [("channels = []", "channels"), ('channels = "qa"', "channels"), ('chanels = ["qa"]', "chanels")],
)
def test_malformed_channel_limit_is_rejected(tmp_path, setting, fragment):
    (path := tmp_path / "sendledger.toml").write_text(f'[tokens.acme]\ntoken = "{TOKEN}"\n{setting}')
    with pytest.raises(InvalidConfig, match=f"tokens.acme: .*{fragment}") as raised:
        load_config(path)
    assert TOKEN not in str(raised.value)
