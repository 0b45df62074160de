import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from aiohttp import web

from sendledger.adapters import InvalidConfig
from sendledger.adapters.http import Response, Upload, base_url
from sendledger.adapters.support.redaction import Secrets

from .http_helpers import SECRET, create_call, get_failure, respond_ok, run_server


async def test_refused_connection_is_not_posted(http, closed_port):
    call = create_call()
    failure = await get_failure(http.request("POST", f"http://127.0.0.1:{closed_port}/{SECRET}", call=call))
    assert (failure.kind, failure.not_posted, failure.outage, call.written) == ("transient", True, True, False)


async def test_failed_tls_handshake_is_not_posted(http):
    async with run_server(respond_ok) as (url, requests):
        failure = await get_failure(http.request("POST", url.replace("http", "https"), call=create_call()))
    assert (failure.kind, failure.not_posted, failure.outage, requests) == ("transient", True, True, [])


async def test_rejected_proxy_tunnel_is_not_posted(http, monkeypatch, closed_port):
    async with run_server(lambda request: web.Response(status=502)) as (url, requests):
        monkeypatch.setenv("https_proxy", url.removesuffix(f"/{SECRET}").replace("//", "//me:hunter2@"))
        monkeypatch.setenv("no_proxy", "elsewhere.invalid")
        failure = await get_failure(http.request("POST", f"https://127.0.0.2:{closed_port}/", call=create_call()))
    assert [request.method for request in requests] == ["CONNECT"]
    assert failure.not_posted and failure.outage and "hunter2" not in failure.detail


async def test_refused_connection_after_earlier_write_is_ambiguous(http, closed_port):
    call = create_call()
    async with run_server(respond_ok) as (url, _):
        await http.request("POST", url, call=call)
    assert (await get_failure(http.request("POST", f"http://127.0.0.1:{closed_port}", call=call))).is_ambiguous


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "GET"])
async def test_dropped_request_is_ambiguous_and_not_resent(http, method):
    def drop_second_request(request):
        if len(requests) == 2:
            request.transport.abort()
        return web.Response()

    async with run_server(drop_second_request) as (url, requests):
        await http.request(method, url)
        failure = await get_failure(http.request(method, url, call=create_call(), json={}))
    assert (failure.is_ambiguous, failure.outage, len(requests)) == (True, True, 2)


@pytest.mark.parametrize(("scheme", "written"), [("https", False), ("http", True)])
async def test_cancelled_call_reports_whether_it_was_written(http, listener, scheme, written):
    call, loop = create_call(), asyncio.get_running_loop()
    url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
    task = asyncio.create_task(http.request("POST", url, call=call, json={}))
    with (await loop.sock_accept(listener))[0] as peer:
        await loop.sock_recv(peer, 1)  # The start of a handshake, or of the request.
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled() and call.written is written


async def test_request_is_not_written_after_deadline(http):
    async with run_server(respond_ok) as (url, requests):
        failure = await get_failure(http.request("POST", url, call=create_call(-1), json={}))
        await http.request("GET", url)
    assert (failure.kind, failure.not_posted, [request.method for request in requests]) == ("cancelled", True, ["GET"])


async def test_connection_closed_by_peer_is_not_reused(http, listener):
    loop, url = asyncio.get_running_loop(), f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def respond_once():
        peer, _ = await loop.sock_accept(listener)
        await loop.sock_recv(peer, 4096)
        await loop.sock_sendall(peer, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        return peer

    for _ in range(2):
        server_task = asyncio.create_task(respond_once())
        assert (await http.request("POST", url, call=create_call())).ok
        (await server_task).close()


async def test_request_without_call_has_own_timeout(http, listener):
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    assert "TimeoutError" in (await get_failure(http.request("GET", url, timeout=0.02))).detail


async def test_connections_are_reused_without_cookies_and_reopen_after_close(http):
    ports = []

    def set_cookie(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        return web.Response(headers={"Set-Cookie": "a=b"})

    async with run_server(set_cookie) as (url, requests):
        url = url.replace("127.0.0.1", "localhost")  # The default cookie jar ignores cookies from an IP address.
        await http.request("GET", url)
        await http.request("GET", url)
        await http.close()
        await http.request("GET", url)
    assert ports[0] == ports[1] != ports[2]
    assert not any("Cookie" in request.headers for request in requests)


async def test_only_download_without_headers_follows_redirect(http):
    async with (
        run_server(respond_ok) as (redirect_url, redirected_requests),
        run_server(lambda request: web.Response(status=307, headers={"Location": redirect_url})) as (url, _),
    ):
        assert "HTTP 307" in (await get_failure(http.request("POST", url, json={}))).detail
        await get_failure(http.download(url, headers={"X-Key": SECRET}))
        assert redirected_requests == []
        assert await http.download(url) == b"{}"


async def test_each_body_type_is_encoded(http):
    async with run_server(respond_ok) as (url, requests):
        await http.request("POST", url, json={"a": "é"}, params={"q": "a&b"})
        await http.request("POST", url, form={"a": "b&c"})
        await http.request("POST", url, form={"a": "b", "f": Upload('é "x"\r\n.txt', b"\0\1")})
        await http.request("PUT", url, data=b"\xff", content_type="image/png")
        json_request, form, multipart, raw = requests
        assert (await json_request.json(), json_request.query["q"]) == ({"a": "é"}, "a&b")
        assert (form.content_type, (await form.post())["a"]) == ("application/x-www-form-urlencoded", "b&c")
        assert (await multipart.post())["f"].filename == 'é "x"  .txt'
        assert (raw.content_type, await raw.read()) == ("image/png", b"\xff")


async def test_unencodable_body_is_invalid_payload(http):
    async with run_server(respond_ok) as (url, requests):
        failure = await get_failure(http.request("POST", url, json={"a": "\ud800"}))
    assert (failure.kind, failure.not_posted, failure.outage, requests) == ("invalid_payload", True, False, [])


@pytest.mark.parametrize(
    ("status", "kind", "ambiguous", "outage"),
    [
        (200, "unknown", True, False),
        (303, "unknown", True, False),
        (308, "not_found", False, False),
        (400, "invalid_payload", False, False),
        (401, "auth", False, False),
        (403, "permission", False, False),
        (404, "not_found", False, False),
        (409, "conflict", True, False),
        (413, "invalid_payload", False, False),
        (429, "rate_limit", False, False),
        (500, "transient", True, False),
        (502, "transient", True, True),
        (503, "transient", True, True),
        (504, "transient", True, True),
    ],
)
def test_default_classification_of_status(status, kind, ambiguous, outage):
    failure = Response(status, {}, b"x" * 295 + SECRET.encode() * 99, Secrets([SECRET])).failure()
    assert (failure.kind, failure.is_ambiguous, failure.outage) == (kind, ambiguous, outage)
    assert SECRET[:4] not in failure.detail and len(failure.detail) < 320


def test_retry_after_is_seconds_or_a_date():
    def parse_retry_after(header):
        return Response(429, {"Retry-After": header}, b"", Secrets()).failure().retry_after

    assert [parse_retry_after(header) for header in ("7", "0.5", "-1", "inf", "soon")] == [7, 0.5, 0, None, None]
    assert 3000 < parse_retry_after(format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)) <= 3600


@pytest.mark.parametrize("url", ["", SECRET, f"ftp://host/{SECRET}", "http://", "http://host:port", None])
def test_malformed_url_error_omits_the_url(url):
    with pytest.raises(InvalidConfig, match="api_url") as caught:
        base_url(url)
    assert SECRET not in str(caught.value)
