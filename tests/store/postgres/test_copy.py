import pytest

from sendledger import InvalidInput, Messages
from sendledger.ops.cli import main
from sendledger.store.event_store import EventStore
from tests.support.engines import create_qa


async def read_log(url):
    return [entry async for entry in Messages(url).state.feed(follow=False)]


@pytest.fixture
async def source(sqlite_url, tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(range(256)))
    async with Messages(sqlite_url, {"qa": create_qa()}) as messages:
        await messages.send("qa:ann", "sent \0", key="sent")
        await messages.until_idle()
    await messages.enqueue_many([messages.draft("qa:ann", str(number)) for number in range(300)])
    await messages.enqueue("qa:bob", attachments=[tmp_path / "a.bin"])
    return messages


async def test_a_copy_keeps_positions_keys_and_attachments_and_its_backlog_is_sent(source, sqlite_url, postgres_url):
    target = Messages(postgres_url, {"qa": (channel := create_qa())})
    assert await target.state.copy_from(sqlite_url) == len(await read_log(sqlite_url))
    assert await read_log(postgres_url) == await read_log(sqlite_url)
    assert await target.state.list(limit=400) == await source.state.list(limit=400)
    assert (await target.enqueue("qa:ann", "sent \0", key="sent")).status == "sent"
    await target.run(until_idle=True)
    assert channel.platform.texts("ann") == [str(number) for number in range(300)]
    assert channel.platform.shown("bob")[0].data == bytes(range(256))


async def test_copy_interrupted_before_its_rebuild_finishes_on_open(source, sqlite_url, postgres_url, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(EventStore, "rebuild", lambda *_: 1 / 0)
        await Messages(postgres_url).state.copy_from(sqlite_url)
    assert await Messages(postgres_url).state.counts() == {"sent": 1, "pending": 301}


async def test_source_with_a_live_worker_is_rejected(source, sqlite_url, postgres_url):
    async with Messages(sqlite_url):
        with pytest.raises(InvalidInput, match="stop them first"):
            await Messages(postgres_url).state.copy_from(sqlite_url)
    assert await read_log(postgres_url) == []


def test_copy_command_rejects_a_nonempty_target(sqlite_url, postgres_url, tmp_path, capsys):
    Messages(sqlite_url, {"qa": create_qa()}).enqueue_sync("qa:ann", "hi")
    (config := tmp_path / "sendledger.toml").write_text(f'database = "{postgres_url}"')
    for status, expected_text in [(0, "copied 1 event"), (2, "is not empty")]:
        with pytest.raises(SystemExit) as raised:
            main(["copy", sqlite_url, "--config", str(config)])
        assert (raised.value.code, expected_text in "".join(capsys.readouterr())) == (status, True)


async def test_a_source_that_does_not_exist_is_not_created(sqlite_url, postgres_url, tmp_path):
    with pytest.raises(InvalidInput, match="does not exist"):
        await Messages(postgres_url).state.copy_from(sqlite_url)
    assert not list(tmp_path.iterdir())
