"""Requests to URLs that another user chooses. They must not reach the bot's private network."""

import asyncio
from ipaddress import ip_address

from yarl import URL

from ...domain.limits import MAX_ATTACHMENT_BYTES
from ..call import refused
from ..http import Http

MAX_REDIRECTS = 3


async def require_public_url(url: str, description: str) -> None:
    """Raise `PlatformError` unless `url` uses TLS and resolves only to public addresses. `description` names it."""
    if not url.lower().startswith(("https://", "wss://")):
        raise refused("permission", f"the URL of {description} does not use TLS")
    try:
        addresses = await asyncio.get_running_loop().getaddrinfo(URL(url).raw_host or "", None)
    except OSError, ValueError:
        raise refused("transient", f"the host name of {description} does not resolve") from None
    if not all(ip_address(address[4][0]).is_global for address in addresses):
        raise refused("permission", f"{description} has a private address")


async def download_public_file(http: Http, url: str) -> bytes:
    """Return the file at `url`, or raise `PlatformError`. The target of each redirect must be public too."""
    for _ in range(MAX_REDIRECTS + 1):
        await require_public_url(url, "the attachment")
        response = await http.request("GET", url, limit=MAX_ATTACHMENT_BYTES, body_format="file")
        if not (300 <= response.status < 400 and (location := response.headers.get("Location"))):
            return response.raise_for_status().body
        try:
            url = str(URL(url).join(URL(location)))
        except ValueError:
            raise refused("not_found", "the attachment's URL redirects to an invalid URL") from None
    raise refused("not_found", f"the attachment's URL redirects more than {MAX_REDIRECTS} times")
