import pytest
from aiohttp import web

from sendledger.adapters import PlatformError
from sendledger.adapters.transport.public_hosts import download_public_file
from tests.support.file_host import FileHost, serve_public_files


def build_redirect(location):
    return web.Response(status=302, headers={"Location": location})


async def test_relative_redirect_is_followed(http, monkeypatch):
    async with serve_public_files(monkeypatch, {"a": build_redirect("/b"), "b": web.Response(body=b"data")}) as url:
        assert await download_public_file(http, f"{url}/a") == b"data"


@pytest.mark.parametrize(("scheme", "cause"), [("http", "does not use TLS"), ("https", "private address")])
async def test_private_url_is_rejected_also_after_a_redirect(http, monkeypatch, scheme, cause):
    async with FileHost({}) as private_host:
        private_url = f"{scheme}://127.0.0.1:{private_host.port}/file"
        async with serve_public_files(monkeypatch, {"a": build_redirect(private_url)}) as public_url:
            for url in private_url, f"{public_url}/a":
                with pytest.raises(PlatformError, match=cause):
                    await download_public_file(http, url)
    assert private_host.requests == []
