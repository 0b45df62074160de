"""Covers what the connection pool relies on below aiohttp's documented interfaces. Run it before raising that pin."""

import asyncio
import gzip
import os
import zlib
from base64 import b64encode
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from yarl import URL

from sendledger.adapters.http import Http, Upload
from sendledger.adapters.support.redaction import Secrets
from sendledger.adapters.transport.sse import StreamingHttp
from sendledger.domain.limits import MIB

from .http_helpers import SECRET, create_call, get_failure, respond_ok, run_server

OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
LARGE_BODY_BYTES = 32 * MIB
"""More than the socket buffers of both peers hold."""


@asynccontextmanager
async def start_request(http, listener, method="POST", **options):
    """Yield the request's task and the server's socket, once the start of the request has been read."""
    loop, url = asyncio.get_running_loop(), f"http://127.0.0.1:{listener.getsockname()[1]}"
    task = asyncio.create_task(http.request(method, url, call=create_call(), **options))
    with (await loop.sock_accept(listener))[0] as peer:
        await loop.sock_recv(peer, 4096)
        yield task, peer


async def count_remaining_bytes(peer):
    byte_count = 0
    while chunk := await asyncio.get_running_loop().sock_recv(peer, MIB):
        byte_count += len(chunk)
    return byte_count


def encode_basic_auth(credentials):
    return f"Basic {b64encode(credentials.encode()).decode()}"


@pytest.mark.parametrize(
    ("method", "raw_response", "expected_body"),
    [
        ("POST", b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + OK_RESPONSE, b"{}"),
        ("POST", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n", b"{}"),
        ("POST", b"HTTP/1.0 200 OK\r\n\r\n{}", b"{}"),
        ("POST", b"HTTP/1.1 204 No Content\r\n\r\n", b""),
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n", b""),
    ],
)
async def test_each_response_framing_is_parsed(http, listener, method, raw_response, expected_body):
    async with start_request(http, listener, method) as (task, peer):
        peer.sendall(raw_response)
    response = await task
    assert (response.ok, response.body) == (True, expected_body)


@pytest.mark.parametrize(
    "raw_response",
    [
        OK_RESPONSE[:-1],
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
        b"HTTP/1.1 200",
        b"not HTTP\r\n\r\n",
    ],
)
async def test_truncated_or_malformed_response_is_ambiguous(http, listener, raw_response):
    async with start_request(http, listener) as (task, peer):
        peer.sendall(raw_response)
    failure = await get_failure(task)
    assert failure.is_ambiguous and "\n" not in failure.detail


async def test_malformed_chunk_after_the_headers_ends_the_request(http, listener):
    async with start_request(http, listener) as (task, peer):
        peer.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n")
        async with run_server(respond_ok) as (url, _):
            await http.request("GET", url)  # Meanwhile the event loop reads the headers.
        peer.sendall(b"not a chunk\r\n")
        assert (await get_failure(task)).is_ambiguous


async def test_malformed_chunk_ends_an_event_stream(listener):
    loop, url = asyncio.get_running_loop(), URL(f"http://127.0.0.1:{listener.getsockname()[1]}")

    async def accept_request():
        peer, _ = await loop.sock_accept(listener)
        await loop.sock_recv(peer, 4096)
        peer.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        return peer

    server_task = asyncio.create_task(accept_request())
    async with StreamingHttp(Secrets()).open_event_stream(url) as stream:
        with await server_task as peer:
            peer.sendall(b"not a chunk\r\n")
            assert "HttpProcessingError" in (await get_failure(stream.read_event())).detail


async def test_compressed_body_is_returned_only_if_complete_and_within_the_limit(http):
    content = os.urandom(MIB // 2) + bytes(MIB // 2)
    compressed = gzip.compress(content)

    def respond_with_prefix(request):
        return web.Response(body=compressed[: int(request.query["length"])], headers={"Content-Encoding": "gzip"})

    async with run_server(respond_with_prefix) as (url, _):
        assert await http.download(f"{url}?length={len(compressed)}", limit=MIB) == content
        failure = await get_failure(http.download(f"{url}?length={len(compressed)}", limit=MIB - 1))
        assert failure.is_ambiguous and f"limit of {MIB - 1} bytes" in failure.detail
        for length in len(compressed) // 2, len(compressed) - 1:
            failure = await get_failure(http.download(f"{url}?length={length}"))
            assert failure.is_ambiguous and "truncated" in failure.detail


@pytest.mark.parametrize(
    ("encoding", "body", "cause"),
    [("deflate", zlib.compress(b"{}"), "incorrect header"), ("gzip", gzip.compress(b"{}") * 2, "trailing data")],
    ids=["encoding", "members"],
)
async def test_unsupported_compression_is_rejected(http, encoding, body, cause):
    async with run_server(lambda _: web.Response(body=body, headers={"Content-Encoding": encoding})) as (url, requests):
        assert cause in (await get_failure(http.download(url))).detail
    assert requests[0].headers["Accept-Encoding"] == "gzip"


@pytest.mark.parametrize("is_multipart", [False, True])
async def test_cancellation_stops_an_upload(http, listener, is_multipart):
    content = bytes(LARGE_BODY_BYTES)
    options = {"form": {"file": Upload("a.bin", content)}} if is_multipart else {"data": content}
    async with start_request(http, listener, **options) as (task, peer):
        task.cancel()
        assert await count_remaining_bytes(peer) < LARGE_BODY_BYTES / 2


async def test_response_during_an_upload_is_returned_and_closes_the_connection(http, listener):
    async with start_request(http, listener, data=bytes(LARGE_BODY_BYTES)) as (task, peer):
        peer.sendall(OK_RESPONSE.replace(b"200 OK", b"413 Too Large"))
        assert (await task).status == 413
        assert await count_remaining_bytes(peer) < LARGE_BODY_BYTES / 2


async def test_large_bodies_are_transferred_whole_over_one_connection(http):
    content, ports = os.urandom(MIB - 1), set()

    def respond_with_content(request):
        ports.add(request.transport.get_extra_info("peername")[1])
        return web.Response(body=content * 4)

    async with run_server(respond_with_content) as (url, requests):
        for _ in range(2):
            assert (await http.request("PUT", url, data=content, body_format="file")).body == content * 4
        assert ([await request.read() for request in requests], len(ports)) == ([content] * 2, 1)


async def test_unsolicited_response_is_not_returned_for_the_next_request(http, listener):
    async with start_request(http, listener) as (first_task, first_peer):
        first_peer.sendall(OK_RESPONSE)
        await first_task
        first_peer.sendall(OK_RESPONSE.replace(b"200 OK", b"408 Timeout"))
        async with run_server(respond_ok) as (url, _):
            await http.request("GET", url)  # Meanwhile the event loop reads the idle connection.
        async with start_request(http, listener) as (second_task, second_peer):
            second_peer.sendall(OK_RESPONSE)
            assert (await second_task).status == 200


@pytest.mark.parametrize("headers", [{"X-Key": "a\r\nX-Other: b"}, {"X-Other: b\r\nX-Key": "a"}, {"X-Key": "a\0"}])
async def test_header_with_control_character_is_rejected_before_the_write(http, headers):
    call = create_call()
    async with run_server(respond_ok) as (url, requests):
        failure = await get_failure(http.request("POST", url, call=call, json={}, headers=headers))
    assert (failure.kind, failure.not_posted, call.written, requests) == ("invalid_payload", True, False, [])


@pytest.mark.parametrize("url", [f"ftp://127.0.0.1/{SECRET}", f"/{SECRET}", "http://"])
async def test_url_without_http_origin_is_rejected(http, url):
    failure = await get_failure(http.request("POST", url))
    assert (failure.kind, failure.not_posted) == ("invalid_payload", True)
    assert "must have a host and the scheme http or https" in failure.detail


async def test_request_headers_override_default_headers_for_one_request():
    http = Http(Secrets(), headers={"X-Key": "default", "User-Agent": "bot"})
    async with run_server(respond_ok) as (url, requests):
        await http.request("POST", url, json={}, headers={"x-key": "custom", "content-type": "text/plain"})
        await http.request("GET", url)
        await http.close()
    names = ("X-Key", "User-Agent", "Content-Type")
    assert [[request.headers.getall(name, []) for name in names] for request in requests] == [
        [["custom"], ["bot"], ["text/plain"]],
        [["default"], ["bot"], []],
    ]


async def test_default_content_type_overrides_that_of_the_body():
    http = Http(Secrets(), headers={"content-type": "application/vnd.api+json"})
    async with run_server(respond_ok) as (url, requests):
        await http.request("POST", url, json={})
        await http.close()
    assert requests[0].headers.getall("Content-Type") == ["application/vnd.api+json"]


@pytest.mark.parametrize("scheme", ["http://", ""])
async def test_plain_http_proxy_gets_the_absolute_url_and_its_credentials(http, monkeypatch, closed_port, scheme):
    target_url = f"http://127.0.0.2:{closed_port}/path?a=b"
    async with run_server(respond_ok) as (url, requests):
        monkeypatch.setenv("http_proxy", url.removesuffix(f"/{SECRET}").replace("http://", f"{scheme}me:hunter2@"))
        monkeypatch.setenv("no_proxy", "elsewhere.invalid")
        for _ in range(2):
            await http.request("POST", f"{target_url}#fragment", json={})
    expected = (target_url, f"127.0.0.2:{closed_port}", encode_basic_auth("me:hunter2"))
    for request in requests:
        assert (request.raw_path, request.headers["Host"], request.headers["Proxy-Authorization"]) == expected
    assert len(requests) == 2


@pytest.mark.parametrize("proxy", ["http://me:hunter2@127.0.0.1:port", "http://", "socks5://127.0.0.1:{port}"])
async def test_invalid_proxy_is_an_outage_that_names_its_variable(http, monkeypatch, closed_port, proxy):
    monkeypatch.setenv("https_proxy", proxy.format(port=closed_port))
    monkeypatch.setenv("no_proxy", "elsewhere.invalid")
    failure = await get_failure(http.request("POST", f"https://127.0.0.2:{closed_port}", json={}))
    assert (failure.kind, failure.not_posted, failure.outage) == ("transient", True, True)
    assert "HTTPS_PROXY" in failure.detail and "hunter2" not in failure.detail


@pytest.mark.parametrize("is_websocket", [False, True])
async def test_tunnel_request_has_no_default_header(monkeypatch, listener, closed_port, is_websocket):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "elsewhere.invalid")
    http, url = Http(Secrets(), headers={"Authorization": SECRET}), f"https://127.0.0.2:{closed_port}"
    task = asyncio.create_task(http.upgrade(url, None, 1024) if is_websocket else http.request("POST", url))
    loop = asyncio.get_running_loop()
    with (await loop.sock_accept(listener))[0] as peer:
        tunnel_request = (await loop.sock_recv(peer, 4096)).decode()
    assert (await get_failure(task)).not_posted
    await http.close()
    assert tunnel_request.startswith(f"CONNECT 127.0.0.2:{closed_port} ") and SECRET not in tunnel_request


async def test_websocket_handshake_has_the_default_headers_and_its_own():
    http = Http(Secrets(), headers={"X-Key": "default", "User-Agent": "bot"})
    async with run_server(respond_ok) as (url, requests):
        await get_failure(http.upgrade(url, {"x-key": "custom"}, 1024))
        await http.close()
    assert [requests[0].headers.getall(name) for name in ("X-Key", "User-Agent")] == [["custom"], ["bot"]]


async def test_body_of_a_followed_redirect_does_not_count_against_the_limit(http):
    redirect = web.Response(status=302, headers={"Location": "/file"}, text="Moved. " * 20)
    async with run_server(lambda request: respond_ok(request) if request.path == "/file" else redirect) as (url, _):
        assert await http.download(url, limit=2) == b"{}"


async def test_url_credentials_follow_a_redirect_only_within_the_origin(http):
    def redirect(request):
        location = other_url if request.path == "/second" else str(request.url.with_path("/second"))
        return web.Response(status=302, headers={"Location": location})

    async with run_server(respond_ok) as (other_url, other_requests), run_server(redirect) as (url, requests):
        await http.download(url.replace("//", "//me:p%40ss@"))
    expected = [encode_basic_auth("me:p@ss")] * 2 + [None]
    assert [request.headers.get("Authorization") for request in requests + other_requests] == expected


async def test_redirect_loop_ends(http):
    async with run_server(lambda _: web.Response(status=302, headers={"Location": "/loop"})) as (url, requests):
        failure = await get_failure(http.download(url))
    assert ("redirects 10 times" in failure.detail, len(requests)) == (True, 10)


async def test_dropped_websocket_handshake_is_not_resent(http):
    def drop_request(request):
        request.transport.abort()
        return web.Response()

    async with run_server(drop_request) as (url, requests):
        failure = await get_failure(http.upgrade(url, None, 1024))
    assert (failure.outage, len(requests)) == (True, 1)
