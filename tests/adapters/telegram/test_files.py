"""Reading received files from a self-hosted server's directory."""

import json

import pytest

from sendledger.adapters import Attachment, PlatformError
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TOKEN


@pytest.fixture
def read_file(server, tmp_path):
    (tmp_path / TOKEN / "documents").mkdir(parents=True)
    (tmp_path / TOKEN / "documents/a.txt").write_bytes(b"content")
    (tmp_path / "private.txt").write_bytes(b"private")
    (tmp_path / TOKEN / "link").symlink_to(tmp_path / "private.txt")

    async def read_reported_file(path, has_directory):
        result = {"file_path": path.format(root=tmp_path, token=TOKEN)}
        server.fail(200, body=json.dumps({"ok": True, "result": result}))
        adapter = Telegram(TOKEN, server.url, files_directory=str(tmp_path) if has_directory else None)
        try:
            return await adapter.receiver.download(Attachment("file", "a.txt", reference={"file_id": "f"}))
        finally:
            await adapter.close()

    return read_reported_file


@pytest.mark.parametrize(
    ("path", "has_directory"),
    [("{root}/{token}/documents/a.txt", False), ("/mount/{token}/documents/a.txt", True), ("documents/a.txt", True)],
)
async def test_file_is_read_from_bot_directory(read_file, path, has_directory):
    assert await read_file(path, has_directory) == b"content"


@pytest.mark.parametrize(
    ("path", "has_directory", "phrase"),
    [
        ("{root}/private.txt", False, "outside"),
        ("{root}/{token}/../private.txt", False, "outside"),
        ("{root}/{token}/link", False, "outside"),
        ("../private.txt", True, "outside"),
        ("{root}/{token}/documents", False, "missing"),
        ("{root}/mount/{token}/documents/a.txt", False, "files_directory"),
        ("documents/a.txt", False, "files_directory"),
    ],
)
async def test_other_path_is_rejected_without_token_in_error(read_file, path, has_directory, phrase):
    with pytest.raises(PlatformError, match=phrase) as raised:
        await read_file(path, has_directory)
    assert TOKEN not in str(raised.value)
