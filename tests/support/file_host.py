"""A file server on loopback that `download_public_file` treats as public."""

from contextlib import asynccontextmanager

from aiohttp import web

from sendledger.adapters.transport import public_hosts

from .fake_server import FakeServer


class FileHost(FakeServer):
    def __init__(self, responses):
        super().__init__()
        self.responses = responses

    def routes(self):
        return [web.get("/{name}", self.get_file)]

    async def get_file(self, request):
        return self.responses[request.match_info["name"]]


@asynccontextmanager
async def serve_public_files(monkeypatch, responses):
    """Serve each of `responses` once, by file name, and yield the base URL. Every other URL is still checked."""
    require_public_url = public_hosts.require_public_url

    async def allow_file_host(url, description):
        if not url.startswith(f"{host.url}/"):
            await require_public_url(url, description)

    async with FileHost(responses) as host:
        monkeypatch.setattr(public_hosts, "require_public_url", allow_file_host)
        yield host.url
