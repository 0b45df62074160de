"""The local relay of nostr-sdk on loopback, and a user who sends and receives with nostr-sdk."""

import asyncio
import json
import time

import nostr_sdk as sdk
from aiohttp import ClientSession

from sendledger.adapters.nostr import Nostr
from tests.support.ports import allocate_port
from tests.support.tcp_proxy import TcpProxy

BOT = sdk.Keys.generate()
SECRET = BOT.secret_key().to_bech32()


class Policy(sdk.WritePolicy):
    def __init__(self):
        self.rejection, self.event_ids = None, []

    async def admit_event(self, event, socket_addr):
        self.event_ids.append(event.id().to_hex())
        if self.rejection and event.kind().as_u16() == 1059:
            rejection, self.rejection = self.rejection, None
            return sdk.WritePolicyResult.REJECT(rejection)
        return sdk.WritePolicyResult.ACCEPT()


class LocalRelay:
    """The bot connects through `proxy`."""

    def __init__(self, configure=lambda builder: builder):
        self.person, self.policy, self._configure = sdk.Keys.generate(), Policy(), configure
        self.address, self._created_at = self.person.public_key().to_hex(), int(time.time())

    async def __aenter__(self):
        port = allocate_port()
        builder = sdk.LocalRelayBuilder().addr("127.0.0.1").port(port).write_policy(self.policy)
        self._relay = self._configure(builder.rate_limit(sdk.RateLimit(max_reqs=500, notes_per_minute=10_000))).build()
        sdk.nostr_sdk.uniffi_set_event_loop(asyncio.get_running_loop())
        await self._relay.run()
        self.proxy, self._session = await TcpProxy(port).__aenter__(), ClientSession()
        self.url = f"ws://127.0.0.1:{self.proxy.port}"
        await self.publish_inbox_list(self.url)
        return self

    async def __aexit__(self, *error):
        await self._session.close()
        await self.proxy.__aexit__()
        self._relay.shutdown()

    def adapter(self, *other_urls, **settings):
        return Nostr(SECRET, [self.url, *other_urls], **settings)

    async def request(self, *frame):
        """Send `frame`, and return the relay's frames up to its final response."""
        async with self._session.ws_connect(f"ws://127.0.0.1:{self.proxy.upstream_port}") as socket:
            await socket.send_json(frame)
            frames = []
            while not frames or frames[-1][0] in ("EVENT", "AUTH"):
                frames.append(await socket.receive_json())
            return frames

    async def publish(self, event):
        assert (await self.request("EVENT", json.loads(event.as_json())))[-1][2] is True

    def _build_event(self, kind, text, *tags):
        self._created_at += 1
        builder = sdk.EventBuilder(sdk.Kind(kind), text).tags([sdk.Tag.parse(tag) for tag in tags])
        return builder.custom_created_at(sdk.Timestamp.from_secs(self._created_at))

    async def publish_inbox_list(self, *urls):
        await self.publish(self._build_event(10050, "", *(["relay", url] for url in urls)).finalize(self.person))

    def create_rumor(self, text):
        return self._build_event(14, text, ["p", BOT.public_key().to_hex()]).finalize_unsigned(self.person.public_key())

    async def say(self, rumor, sealed_by=None):
        await self.publish(sdk.nip59_make_gift_wrap(sealed_by or self.person, BOT.public_key(), rumor))

    async def list_wraps(self):
        frames = await self.request("REQ", "all", {"kinds": [1059], "#p": [self.address]})
        return [frame[2] for frame in frames if frame[0] == "EVENT"]

    async def list_rumors(self):
        """Return the rumor of each wrap, in publication order."""
        wraps = sorted(await self.list_wraps(), key=lambda wrap: self.policy.event_ids.index(wrap["id"]))
        events = [sdk.Event.from_json(json.dumps(wrap)) for wrap in wraps]
        gifts = [sdk.UnwrappedGift.from_gift_wrap(self.person, event) for event in events]
        assert all(gift.sender().to_hex() == BOT.public_key().to_hex() for gift in gifts)
        return [json.loads(gift.rumor().as_json()) for gift in gifts]
