"""The real sidecar under Node.js, with a fake zca-js."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sendledger import Messages, mention
from sendledger.adapters import Attachment, InvalidConfig, PlatformError
from sendledger.adapters.zalo_personal import ZaloPersonal
from sendledger.messages.attachments import File
from tests.adapters.zalo_personal.fake_server import COOKIE, CREDENTIALS, FakeSidecar, build_message_data
from tests.support.listeners import SETTINGS, create_recording_engine
from tests.support.wait import wait_until

needs_node = pytest.mark.skipif(shutil.which("node") is None, reason="needs Node.js")


@pytest.fixture
def zca(tmp_path):
    (module := tmp_path / "node_modules" / "zca-js").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("fake_zca.cjs"), module / "index.js")
    return module


def create_adapter(zca):
    return ZaloPersonal(CREDENTIALS, zca_dir=str(zca.parent.parent), **SETTINGS)


def list_calls(zca, name):
    lines = (zca / "calls.jsonl").read_text().splitlines()
    return [rest for method, *rest in map(json.loads, lines) if method == name]


@needs_node
async def test_each_part_is_one_call_and_library_error_is_unknown_outcome(zca, sqlite_url):
    async with Messages(sqlite_url, {"chat": create_adapter(zca)}) as messages:
        sent = await messages.send("chat:group:300", "😀 **hi**", attachments=[File(b"ab", "dot.PNG")])
        assert sent.receipt.platform_ids == ("7", "8")
        assert (await messages.send("chat:200", attachments=[File(b"ab", "a.pdf")])).status == "failed"
        assert (await messages.send("chat:200", "boom")).status == "unknown"
    image = {"data": {"type": "Buffer", "data": [97, 98]}, "filename": "dot.png", "metadata": {"totalSize": 2}}
    assert list_calls(zca, "send") == [
        [{"msg": "😀 hi", "styles": [{"start": 3, "len": 2, "st": "b"}]}, "300", 1],
        [{"msg": "", "attachments": [image]}, "300", 1],
        [{"msg": "boom"}, "200", 0],
    ]


@needs_node
async def test_mention_is_received_and_displaced_listener_does_not_reconnect(zca, sqlite_url, caplog):
    message = {
        "type": 1,
        "threadId": "300",
        "isSelf": False,
        "data": build_message_data("5", "hi", mentions=[{"uid": "100"}]),
    }
    (zca / "events.json").write_text(json.dumps([["error", "noise"], ["message", message], ["closed", 3000]]))
    messages, received = create_recording_engine(sqlite_url, adapter := create_adapter(zca))
    async with messages:
        await wait_until(lambda: received and "took over" in caplog.text)
        with pytest.raises(PlatformError, match="took over"):
            await adapter.receiver.listen(None)
        await adapter.receiver.typing(received[0].event.target)
    assert received[0].event.mentioned and list_calls(zca, "typing") == [["300", 1]]
    assert list_calls(zca, "start") == [[{"retryOnClose": False}]]


@needs_node
async def test_expired_session_is_auth_failure_with_cookie_redacted(zca):
    await (adapter := create_adapter(zca)).probe()
    (zca / "expired").touch()
    with pytest.raises(PlatformError, match="no session"):
        await adapter.probe()
    with pytest.raises(PlatformError, match="scan a new QR code") as raised:
        await adapter.probe()
    assert raised.value.failure.kind == "auth" and COOKIE not in str(raised.value)


@needs_node
async def test_login_outage_is_transient(zca):
    (zca / "down").touch()
    with pytest.raises(PlatformError, match="Bad Gateway") as raised:
        await create_adapter(zca).probe()
    assert (raised.value.failure.kind, raised.value.failure.outage) == ("transient", True)


@needs_node
async def test_missing_library_error_names_install_command(tmp_path):
    with pytest.raises(PlatformError, match="npm install zca-js"):
        await ZaloPersonal(CREDENTIALS, zca_dir=str(tmp_path)).check()


@needs_node
def test_login_saves_owner_only_credentials(zca, tmp_path):
    subprocess.run([sys.executable, "-m", "sendledger.adapters.zalo_personal"], cwd=tmp_path, check=True)
    saved = tmp_path / "zalo-credentials.json"
    assert saved.stat().st_mode & 0o077 == 0
    assert ZaloPersonal(saved.read_text()).secrets.redact("new-cookie") == "[redacted]"


def test_malformed_credentials_error_names_login_command():
    with pytest.raises(InvalidConfig, match="python -m"):
        ZaloPersonal("{}")


async def test_download_is_restricted_to_zalo_hosts():
    with pytest.raises(PlatformError, match="Zalo's hosts"):
        await ZaloPersonal(CREDENTIALS).receiver.download(Attachment("file", "a", reference={"href": "file:a"}))


@needs_node
async def test_mention_has_utf16_range(zca, sqlite_url):
    async with Messages(sqlite_url, {"chat": create_adapter(zca)}) as messages:
        await messages.send("chat:group:300", f"😀 **hi {mention('200', 'A&B')}** {mention('-1', 'All')}")
    [[content, *_]] = list_calls(zca, "send")
    assert content == {
        "msg": "😀 hi @A&B @All",
        "styles": [{"start": 3, "len": 7, "st": "b"}],
        "mentions": [{"uid": "200", "pos": 6, "len": 4}],
    }


@needs_node
async def test_each_content_type_and_reaction_is_translated(zca):
    photo = {"href": "https://f.zdn.vn/1", "params": '{"is_group_layout":1,"group_layout_id":9}'}
    contact = {"action": "recommened.user", "title": "Bob", "description": '{"phone":"0123"}', "params": "7"}
    location = {"description": "1 Main St", "params": '{"latitude":1.5,"longitude":2.5}'}
    cases = [
        ("chat.photo", photo, ("message", "", "9", None)),
        ("chat.sticker", {"id": 1}, ("message", "[Sticker]", None, None)),
        ("chat.location.new", location, ("message", "[Location: 1 Main St, 1.5, 2.5]", None, None)),
        ("chat.recommended", contact, ("message", "[Contact: Bob, 0123]", None, None)),
        (
            "chat.recommended",
            {"title": "A", "href": "https://a.invalid"},
            ("message", "A\nhttps://a.invalid", None, None),
        ),
        (
            "chat.recommended",
            {"action": "recommened.misscall", "title": "sendBubbleMessage"},
            ("other", "", None, None),
        ),
        ("chat.reaction", {"rIcon": "/-strong", "rMsg": [{"gMsgID": 5}]}, ("reaction", "", None, "👍")),
    ]
    events = [
        [
            "reaction" if "rIcon" in content else "message",
            {"type": 0, "isGroup": False, "threadId": "200", "isSelf": False}
            | {"data": build_message_data("6", content, msgType=message_type)},
        ]
        for message_type, content, _ in cases
    ]
    (zca / "events.json").write_text(json.dumps([*events, ["closed", 1006]]))
    adapter, received = create_adapter(zca), []

    class RecordingInbox:
        async def deliver(self, events):
            received.extend(events)

    await adapter.receiver.account()
    with pytest.raises(PlatformError, match="1006"):
        await adapter.receiver.listen(RecordingInbox())
    await adapter.close()
    assert [(event.kind, event.body.text, event.album, event.value) for event in received] == [
        expected for *_, expected in cases
    ]


async def test_inbound_mention_length_is_in_utf16_units():
    async with FakeSidecar() as sidecar:
        adapter = ZaloPersonal(CREDENTIALS, node=sidecar.command)
        mentions = [{"uid": await adapter.receiver.account(), "pos": 0, "len": 9}]
        await adapter.close()
    data = build_message_data("5", "@Shop🍎🍎 /help", mentions=mentions)
    [event] = adapter.receiver.translate({"group": True, "threadId": "300", "isSelf": False, "data": data})
    assert (event.kind, event.value) == ("command", "help")
