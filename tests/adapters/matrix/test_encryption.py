"""Encrypted rooms on Synapse. The peer is matrix-nio's client."""

import json

import nio
import pytest
from nio.crypto import decrypt_attachment, encrypt_attachment

from sendledger import File
from sendledger.adapters import PlatformError
from sendledger.adapters.matrix import Matrix, receiver
from tests.adapters.matrix.bots import Listener, create_engine
from tests.support.synapse import SYNAPSE_XDIST_GROUP, User
from tests.support.wait import wait_until

pytestmark = SYNAPSE_XDIST_GROUP


class Client(nio.AsyncClient):
    def __init__(self, user, directory):
        super().__init__(user.url, store_path=str(directory))
        self.restore_login(user.id, user.device, user.token)
        self.withheld = None
        """If it is a list, room keys are appended to it instead of being sent."""

    async def __aenter__(self):
        await self.keys_upload()
        return self

    async def __aexit__(self, *error):
        await self.close()

    async def say(self, room, text, extra=None):
        await self.sync()
        content = {"msgtype": "m.text", "body": text} | (extra or {})
        await self.room_send(room, "m.room.message", content, ignore_unverified_devices=True)

    async def read_events(self, room, author):
        """Return the decrypted content of the author's events, with None where the key is missing."""
        await self.sync()
        chunk = (await self.room_messages(room, limit=100, message_filter={"types": ["m.room.encrypted"]})).chunk
        return [
            event.source["content"] if event.decrypted else None for event in chunk[::-1] if event.sender == author.id
        ]

    async def _send(self, response_class, method, path, data=None, *args, **kwargs):
        if self.withheld is not None and "/sendToDevice/" in path:
            return self.withheld.append(json.loads(data))
        return await super()._send(response_class, method, path, data, *args, **kwargs)


@pytest.fixture
def store_options(tmp_path):
    return {"encryption_store": str(tmp_path / "keys")}


@pytest.fixture
async def client(ada, room, tmp_path):
    await ada.encrypt(room)
    async with Client(ada, tmp_path) as client:
        yield client


async def reply_with_files(inbound):
    files = [File(await attachment.read() + b" back", attachment.name) for attachment in inbound.attachments]
    await inbound.reply(f"re: {inbound.text}", attachments=files)


async def test_encrypted_text_and_files_survive_restart(database_url, ada, bot, room, client, store_options):
    async with Listener(database_url, bot, reply_with_files, **store_options) as first:
        await client.say(room, "secret one")
        await first.wait_for_text("secret one")
    # This uses the room key that the bot received before it stopped.
    encrypted, file = encrypt_attachment(b"secret bytes")
    file = {"msgtype": "m.file", "filename": "secret.txt", "file": file | {"url": await ada.upload(encrypted)}}
    await client.say(room, "secret two", file)
    async with Listener(database_url, bot, reply_with_files, **store_options) as second:
        assert await second.wait_for_text("secret two") == ["secret two"]

    one, two = await client.read_events(room, bot)
    assert (one["body"], two["body"]) == ("re: secret one", "re: secret two")
    stored, file = await ada.download(two["file"]["url"]), two["file"]
    assert decrypt_attachment(stored, file["key"]["k"], file["hashes"]["sha256"], file["iv"]) == b"secret bytes back"
    assert b"secret" not in stored + json.dumps(await ada.history(room, bot)).encode()


async def test_missing_key_defers_only_its_events_across_restart(database_url, ada, bot, room, client, store_options):
    client.withheld = []
    async with Listener(database_url, bot, **store_options) as first:
        await client.say(room, "one")
        await client.say(room, "two")
        await ada.say(room, "unencrypted")
        assert await first.wait_for_text("unencrypted") == ["unencrypted"]
    async with Listener(database_url, bot, **store_options) as second:
        await ada.call("PUT", "sendToDevice", "m.room.encrypted", "late", body=client.withheld[0])
        assert await second.wait_for_text("two") == ["one", "two"]
        assert await second.list_dropped() == []


async def test_late_key_delivers_newest_event(database_url, ada, bot, room, client, store_options, caplog):
    client.withheld = []
    async with Listener(database_url, bot, **store_options) as listener:
        await client.say(room, "late")
        await wait_until(lambda: "waits for its key" in caplog.text)
        await ada.call("PUT", "sendToDevice", "m.room.encrypted", "late", body=client.withheld[0])
        assert await listener.wait_for_text("late") == ["late"]


async def test_event_is_dropped_after_key_timeout(database_url, ada, bot, room, client, store_options, monkeypatch):
    async def poll_dropped():
        await ada.say(room, "nudge")
        return await listener.list_dropped()

    monkeypatch.setattr(receiver, "KEY_TIMEOUT_SECONDS", 0)
    client.withheld = []
    async with Listener(database_url, bot, **store_options) as listener:
        await client.say(room, "locked")
        (dropped,) = await wait_until(poll_dropped)
    assert dropped.envelope.incoming.rejection_reason == "it cannot be decrypted"


async def test_event_without_sender_key_and_device_is_decrypted(database_url, ada, bot, room, client, store_options):
    async with Listener(database_url, bot, **store_options) as listener:
        await client.say(room, "first")
        _, encrypted = client.encrypt(room, "m.room.message", {"msgtype": "m.text", "body": "bare"})
        await ada.post(
            room, {key: encrypted[key] for key in ("algorithm", "ciphertext", "session_id")}, "m.room.encrypted"
        )
        await client.say(room, "last")
        assert await listener.wait_for_text("last") == ["first", "bare", "last"]


async def test_malformed_encrypted_events_do_not_block_room(database_url, ada, bot, room, client, store_options):
    async with Listener(database_url, bot, **store_options) as listener:
        await client.say(room, "first")
        for kind, content in (7, {}), ("\ud800", {}), ("m.room.message", {"msgtype": "m.text", "body": "\ud800"}):
            await ada.post(room, client.encrypt(room, kind, content)[1], "m.room.encrypted")
        await ada.post(room, {"session_id": 7}, "m.room.encrypted")
        await client.say(room, "last", {"m.relates_to": {"m.in_reply_to": {"event_id": "no id"}}})
        assert await listener.wait_for_text("last") == ["first", "last"]
        assert len(await listener.list_dropped()) == 4


async def test_longest_texts_fit_encrypted_edit(database_url, bot, room, client, store_options):
    limit = Matrix.capabilities.text_limit
    texts = ["<" + letter * ((limit - 4) // size) for letter, size in [("\\", 1), ("é", 2), ("😀", 4), ("\x01", 6)]]
    async with create_engine(database_url, bot, **store_options) as messages:
        sent = await messages.send(f"mx:{room}", "short")
        for text in texts:
            assert (await messages.edit(sent, text, plain=True)).status == "sent"
    _, *edits = await client.read_events(room, bot)
    assert [event["m.new_content"]["body"] for event in edits] == texts


async def test_room_key_rotates_on_membership_change(
    database_url, tmp_path, synapse, ada, bot, room, client, store_options
):
    eve = await User.register(synapse, "eve")
    async with create_engine(database_url, bot, **store_options) as messages, Client(eve, tmp_path) as guest:
        await messages.send(f"mx:{room}", "before")
        await eve.call("POST", "join", room, body={})
        await messages.send(f"mx:{room}", "during")
        await eve.call("POST", "rooms", room, "leave", body={})
        await messages.send(f"mx:{room}", "after")
        await eve.call("POST", "join", room, body={})
        assert [event and event["body"] for event in await guest.read_events(room, bot)] == [None, "during", None]
    assert [event["body"] for event in await client.read_events(room, bot)] == ["before", "during", "after"]


async def test_sender_and_listener_share_key_store(database_url, tmp_path, bot, room, client, store_options):
    sender = create_engine(f"sqlite:///{tmp_path / 'sender.db'}", bot, **store_options)
    async with Listener(database_url, bot, reply_with_files, **store_options) as listener, sender:
        await sender.send(f"mx:{room}", "first")
        # Its room key arrives on the Olm session that the sender created.
        await client.say(room, "second")
        await listener.wait_for_text("second")
    assert [event["body"] for event in await client.read_events(room, bot)] == ["first", "re: second"]


async def test_encrypted_room_requires_key_store(database_url, ada, bot, room, monkeypatch):
    async with create_engine(database_url, bot) as messages:
        sent = await messages.send(f"mx:{room}", "in the clear")
        await ada.encrypt(room)
        monkeypatch.delattr("sendledger.adapters.matrix.api.Homeserver.upload")
        results = [
            await messages.send(f"mx:{room}", "secret"),
            await messages.send(f"mx:{room}", attachments=[File(b"secret", "a.txt")]),
            await messages.edit(sent, "secret"),
        ]
    assert {(result.status, "encryption_store" in result.failure.detail) for result in results} == {("failed", True)}
    assert len(await ada.history(room, bot)) == 1


async def test_file_is_uploaded_again_if_room_became_encrypted(database_url, tmp_path, ada, bot, room, store_options):
    class EncryptingMatrix(Matrix):
        async def prepare(self, call):
            prepared = await super().prepare(call)
            await ada.encrypt(room)
            return prepared

    async with (
        Client(ada, tmp_path) as client,
        create_engine(database_url, bot, adapter_class=EncryptingMatrix, **store_options) as messages,
    ):
        await messages.send(f"mx:{room}", attachments=[File(b"secret", "a.txt")])
        (content,) = await client.read_events(room, bot)
    assert "url" not in content
    assert await ada.download(content["file"]["url"]) != b"secret"


async def test_published_device_keys_are_not_replaced(tmp_path, ada, client, store_options):
    adapter = Matrix(ada.token, ada.url, **store_options)
    with pytest.raises(PlatformError, match="has keys that are not in encryption_store"):
        await adapter.check()
    await adapter.close()


async def test_event_with_room_key_of_other_user_is_dropped(database_url, synapse, ada, bot, store_options, tmp_path):
    other_user = await User.register(synapse, "other")
    room = await ada.open_room(bot, other_user)
    await ada.encrypt(room)
    async with Client(ada, tmp_path) as client, Listener(database_url, bot, **store_options) as listener:
        await client.say(room, "first")
        _, encrypted = client.encrypt(room, "m.room.message", {"msgtype": "m.text", "body": "misattributed"})
        await other_user.post(room, encrypted, "m.room.encrypted")
        await client.say(room, "last")
        assert await listener.wait_for_text("last") == ["first", "last"]
        (dropped,) = await listener.list_dropped()
    assert dropped.envelope.incoming.rejection_reason == "its room key did not come from a device of its sender"
