"""Reloading the configuration file."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import pytest

from sendledger import InvalidConfig, InvalidMessage, Messages
from sendledger.testkit.sandbox.loader import load_with_placeholders
from tests.support.engines import create_qa
from tests.support.wait import TIMEOUT_SECONDS, wait_for_status

UNSET = 'webhook_secret = "${NO_SUCH_VARIABLE}"'


@pytest.fixture
def write_config(tmp_path):
    def write_config(header="", **settings_by_channel):
        tables = [f'[channels.{name}]\ntype = "qa"\n{lines}' for name, lines in settings_by_channel.items()]
        (path := tmp_path / "sendledger.toml").write_text("\n".join([header, *tables]))
        return path

    return write_config


async def test_reload_changes_only_the_changed_channels(write_config, tmp_path, caplog):
    (secret_path := tmp_path / "secret").write_text("old-3f9a1c7e5b\n")
    rotated = f'webhook_secret = "${{file:{secret_path}}}"'
    async with Messages.from_config(write_config(same="", changed="", rotated=rotated, removed="")) as messages:
        await messages.add_channel("from_code", create_qa())
        before = messages.channels
        secret_path.write_text("new-6d2e8b4a0f\n")
        write_config("lease = 20", same="", changed="timeout = 7", rotated=rotated, added="")
        await messages.reload_config()

        after = messages.channels
        assert sorted(after) == ["added", "changed", "from_code", "rotated", "same"]
        assert sorted(name for name in after if after[name] is before.get(name)) == ["from_code", "same"]
        assert (after["changed"].options.timeout, after["rotated"].secrets.key) == (7, b"new-6d2e8b4a0f")
        assert {(await messages.send(f"{name}:ann", "hi")).status for name in after} == {"sent"}
        assert "the change of lease takes effect at the next start" in caplog.text
        await messages.reload_config()
        assert messages.channels == after
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("sendledger.db*") if path.is_file())
    assert [text in stored for text in (b"rotated", b"3f9a1c7e5b", b"6d2e8b4a0f")] == [True, False, False]


@pytest.mark.parametrize(("lines", "cause"), [("timeout = ", "not valid TOML"), ("timeot = 1", "mean 'timeout'")])
async def test_invalid_file_changes_nothing(write_config, lines, cause):
    messages = Messages.from_config(write_config(a=""))
    before = messages.channels
    write_config(b="", c=lines)
    with pytest.raises(InvalidConfig, match=cause):
        await messages.reload_config()
    assert messages.channels == before


async def test_reload_requires_a_file():
    with pytest.raises(InvalidConfig, match="from_config"):
        await Messages().reload_config()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (UNSET, "NO_SUCH_VARIABLE is not set"),
        ('webhook_secret = ""', "must not be empty"),
        ('webhook_secret = "${file:secret}"', "must be absolute, got 'secret'"),
        ('webhook_secret = "${file:TMP/missing}"', "missing' cannot be read"),
    ],
)
async def test_unusable_channel_affects_no_other(write_config, tmp_path, caplog, lines, cause):
    lines = lines.replace("TMP", str(tmp_path))
    async with Messages.from_config(write_config(a="", b=lines)) as messages:
        assert cause in messages.unavailable_channels["b"]
        assert cause in caplog.text
        assert cause in (await messages.state.get_health())["b"].problems["unavailable"]
        with pytest.raises(InvalidMessage, match=f"'b' is unavailable: .*{cause}"):
            await messages.send("b:ann", "hi")

        running = messages.channels["a"]
        write_config(a=lines, b="", c=lines)
        await messages.reload_config()
        assert (messages.channels["a"], list(messages.unavailable_channels)) == (running, ["c"])
        assert "a: keeps its previous settings" in caplog.text
        assert [(await messages.send(f"{name}:ann", "hi")).status for name in "ab"] == ["sent", "sent"]

        write_config(a="", b="")
        await messages.reload_config()
        assert (messages.channels["a"], messages.unavailable_channels) == (running, {})


def test_sandbox_gives_every_channel_its_placeholders(write_config):
    messages, names = load_with_placeholders(partial(Messages.from_config, write_config(a="", b=UNSET)))
    assert (list(messages.channels), names) == (["a", "b"], ["NO_SUCH_VARIABLE"])


@asynccontextmanager
async def run_command(*arguments):
    pipe = asyncio.subprocess.PIPE
    command = (sys.executable, "-m", "sendledger", *map(str, arguments))
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=asyncio.subprocess.STDOUT)
    try:
        yield process
        process.terminate()
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def read_until(process, text):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        return await process.stdout.readuntil(text.encode())


@pytest.mark.parametrize("arguments", [("run",), ("console", "--work", "--listen", "127.0.0.1:0")])
async def test_sighup_reloads_a_worker(write_config, arguments):
    producer = Messages.from_config(path := write_config(a="", b=""))
    first, second = [await producer.enqueue(f"{name}:ann", "hi") for name in "ab"]
    write_config(a="", b=UNSET)
    async with run_command(*arguments, "--config", path) as process:
        await read_until(process, "b: unavailable")
        await wait_for_status(producer, first.id, "sent")
        path.write_text("[channels")
        process.send_signal(signal.SIGHUP)
        await read_until(process, "the running configuration stays")
        write_config(a="", b="")
        process.send_signal(signal.SIGHUP)
        await read_until(process, "channels added 1, replaced 0, removed 0, failed 0")
        await wait_for_status(producer, second.id, "sent")


async def test_worker_without_channels_gets_its_first_on_sighup_during_its_start(write_config):
    producer = Messages.from_config(path := write_config(a=""))
    queued = await producer.enqueue("a:ann", "hi")
    write_config()
    async with run_command("run", "--config", path) as process:
        await read_until(process, "starting, for 0 channels")
        write_config(a="")
        process.send_signal(signal.SIGHUP)
        await read_until(process, "channels added 1")
        await wait_for_status(producer, queued.id, "sent")


async def test_sighup_reloads_a_console_that_does_not_send(write_config):
    async def send(text):
        headers, body = {"Authorization": f"Bearer {token}", "Idempotency-Key": text}, {"to": "b:ann", "text": text}
        async with aiohttp.request("POST", f"{url}/api/v1/messages", headers=headers, json=body) as response:
            return response.ok

    async with run_command("console", "--listen", "127.0.0.1:0", "--config", write_config(a="")) as process:
        await read_until(process, "Console: ")
        url, token = [(await process.stdout.readline()).decode().split()[-1] for _ in range(2)]
        assert not await send("before")
        write_config(b="")
        process.send_signal(signal.SIGHUP)
        await read_until(process, "reloaded")
        assert await send("after")
