"""Tests that several adapters share beyond the contract suite. Mix them into a contract harness:

class TestParrot(KillTests, EchoTests, AdapterContract): ...
"""

import pytest

from sendledger import Messages
from sendledger.adapters import gateway_failure
from sendledger.messages.injection import MessagesWithRuntime

from .engines import FAST_RETRY, Clock
from .processes import KILLED, CrashAt, run_worker
from .wait import wait_until
from .webhook_client import ignore, push

KILL_COUNT = 10
RESTART_INTERVAL_SECONDS = 1800
"""The engine clock's advance between runs: longer than any late-arrival window or finite idempotency window."""


class KillTests:
    """Requires `get_adapter_factory`, `create_chats` and, for a finite window, `expire_idempotency_keys`."""

    kill_messages, kill_chats = 1000, 20

    def get_adapter_factory(self):
        """Return a picklable factory that takes the shared options, such as `partial(Parrot, TOKEN, url)`."""
        raise NotImplementedError

    async def create_chats(self, count):
        """Return the addresses of `count` empty chats. `shown` is called with `address` set to each."""
        raise NotImplementedError

    async def expire_idempotency_keys(self):
        """Make the platform's idempotency window expire."""
        raise NotImplementedError

    async def test_kills_leave_one_copy_of_each_message_in_order(self, database_url):
        await self._run_with_kills(database_url, advances_clock=not self.sample.capabilities.idempotency_window)

    async def test_kills_cause_no_duplicate_after_idempotency_window(self, database_url):
        if not 0 < self.sample.capabilities.idempotency_window < float("inf"):
            pytest.skip("this channel has no finite idempotency window")
        await self._run_with_kills(database_url, advances_clock=True, between_runs=self.expire_idempotency_keys)

    async def _run_with_kills(self, database_url, *, advances_clock, between_runs=None):
        async with self.platform():
            chats = await self.create_chats(self.kill_chats)
            # Each text is sent twice in a row, so that reconciliation could mistake one for the other.
            texts = [f"message {index // 2}" for index in range(self.kill_messages // len(chats))]
            messages = Messages(database_url, {"out": self.adapter()})
            queued = await messages.enqueue_many(
                [messages.draft(f"out:{chat}", text) for text in texts for chat in chats]
            )
            for run in range(KILL_COUNT + 1):
                # A send has two crash points, so the kills alternate between before and after a send.
                step = self.kill_messages * 14 // (10 * KILL_COUNT) + run if run < KILL_COUNT else None
                exit_code = await run_worker(
                    _send_until_killed,
                    database_url,
                    self.get_adapter_factory(),
                    step,
                    advances_clock * run * RESTART_INTERVAL_SECONDS,
                )
                assert exit_code == (KILLED if step else 0)
                assert bool((await messages.state.counts()).get("sending")) == bool(step)
                if between_runs:
                    await between_runs()

            assert await messages.state.counts() == {"sent": len(queued)}
            for chat_index, self.address in enumerate(chats):
                shown = await self.shown()
                assert [item.text for item in shown] == texts
                states = [await messages.state.get(item.id) for item in queued[chat_index :: len(chats)]]
                assert all(
                    state.receipt.primary_id in (None, seen.id) for state, seen in zip(states, shown, strict=True)
                )


async def _send_until_killed(database_url, adapter_factory, step, clock_offset):
    adapter, crash = adapter_factory(rate_limit=False, concurrency=8, **FAST_RETRY), CrashAt(step)
    send = adapter.send

    async def send_with_crash_points(call):
        crash.step()
        posted = await send(call)
        crash.step()
        return posted

    adapter.send = send_with_crash_points
    await MessagesWithRuntime(database_url, {"out": adapter}, runtime=Clock(clock_offset)).run(until_idle=True)


class EchoTests:
    """Requires `create_peer_adapter` and `mention`. `address` must be a group chat."""

    mention: str
    """Markdown with which the peer mentions the bot."""

    def create_peer_adapter(self, **options):
        """Return an adapter for a second bot in the same chat."""
        raise NotImplementedError

    async def build_peer_webhook(self, message_id):
        """For a webhook channel, return the signed request that reports the peer's message to the bot."""

    @pytest.mark.parametrize("allow_bots", [False, "mentions", True])
    async def test_tagged_notice_is_dropped_and_untagged_copy_follows_allow_bots(self, database_url, allow_bots):
        async with self.platform():
            options = FAST_RETRY | {"rate_limit": False, "typing": False, "grace": 0}
            channels = {
                "bot": self.adapter(allow_bots=allow_bots, **options),
                "peer": self.create_peer_adapter(**options),
            }
            messages = Messages(database_url, channels, webhooks="127.0.0.1:0")
            messages.on_message(ignore)
            async with messages:
                await _push_if_present(messages, await self.say("hello"))
                await wait_until(lambda: _list_outcomes(messages))

                async def send_from_peer(text, origin=None):
                    sent = await messages.send(f"peer:{self.address}", text, origin=origin)
                    await _push_if_present(messages, await self.build_peer_webhook(id := sent.receipt.primary_id))
                    return await wait_until(lambda: _list_outcomes(messages, id))

                notice = f"{self.mention} something went wrong"
                # Without a native origin tag, a notice is an ordinary bot message until its receipt is stored.
                may_precede_receipt = not allow_bots and self.sample.capabilities.origin == "register"
                assert await send_from_peer(notice, gateway_failure()) in [
                    ["failure_echo"],
                    *[["bot"]] * may_precede_receipt,
                ]
                assert await send_from_peer(notice) == ["handled" if allow_bots else "bot"]
                assert await send_from_peer("to nobody") == ["handled" if allow_bots is True else "bot"]


async def _push_if_present(messages, request):
    if request is not None:
        status, _ = await push(messages, request)
        assert status < 400


async def _list_outcomes(messages, platform_id=None):
    """Return the outcomes of the bot's finished inbound events, optionally only those about `platform_id`."""
    summaries = await messages.state.list(direction="inbound")
    states = [await messages.state.inbound(item.id) for item in summaries if item.channel == "bot"]
    return [
        item.dropped or item.status
        for item in states
        if platform_id in (None, item.envelope.incoming.platform_id) and (item.dropped or item.status == "handled")
    ]
