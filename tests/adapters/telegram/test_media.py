"""The method for each attachment, albums, and their reconciliation."""

import pytest

from sendledger import File

PNG = b"\x89PNG"
SUPERGROUP = -1001234567890


def build_photos(count):
    return [File(PNG + bytes([index]), f"{index}.png") for index in range(count)]


def list_send_methods(server):
    return [request.method for request in server.requests if request.method.startswith("send")]


def list_ids(server, chat):
    return tuple(str(message["message_id"]) for message in server.messages(chat))


def interrupt_album(server, *, posted):
    server.fail(502, body="Bad Gateway", posted=posted, method="sendMediaGroup")


@pytest.mark.parametrize(
    ("name", "size", "kind", "method"),
    [
        ("a.webp", 0, None, "sendPhoto"),
        ("a.gif", 0, None, "sendAnimation"),
        ("a.gif", 0, "file", "sendDocument"),
        ("a.svg", 0, None, "sendDocument"),
        ("a.png", 10 << 20, None, "sendDocument"),
        ("a.mp4", 0, None, "sendVideo"),
        ("a.webm", 0, None, "sendDocument"),
        ("a.mp3", 0, None, "sendAudio"),
        ("a.wav", 0, None, "sendDocument"),
        ("a.ogg", 0, "voice", "sendVoice"),
        ("a.wav", 0, "voice", "sendDocument"),
    ],
)
async def test_attachment_uses_method_that_accepts_it(server, messages, name, size, kind, method):
    await messages.send("tg:5", "Caption", attachments=[File(PNG + bytes(size), name, kind=kind)])
    assert (list_send_methods(server), server.texts(5)) == ([method], ["Caption"])
    assert all(fields["disable_content_type_detection"] == "true" for fields in server.calls("sendDocument"))


async def test_album_has_only_photos_and_videos(server, messages):
    files = [*build_photos(1), File(b"video", "a.mp4"), File(b"GIF8", "a.gif")]
    result = await messages.send("tg:5", "**Look**", attachments=files)
    assert (list_send_methods(server), server.texts(5)) == (["sendMediaGroup", "sendAnimation"], ["Look", "", ""])
    assert result.receipt.platform_ids == list_ids(server, 5)


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize(
    ("address", "caption", "count"), [("5", "**Look**", 10), ("5", "", 2), (f"{SUPERGROUP}/7", "Look", 3)]
)
async def test_interrupted_album_appears_once_with_every_id(server, messages, address, caption, count, posted):
    chat = int(address.partition("/")[0])
    server.configure_ids(chat, next_id=20, max_gap=2, seed=1)
    await messages.send(f"tg:{address}", caption, attachments=build_photos(count))
    interrupt_album(server, posted=posted)

    result = await messages.send(f"tg:{address}", caption, attachments=build_photos(count))

    assert result.status == "sent"
    assert result.receipt.platform_ids == list_ids(server, chat)[count:]
    assert len(server.messages(chat)) == 2 * count
    server.fail(502, body="Bad Gateway", method="sendPhoto")
    assert (await messages.send(f"tg:{address}", attachments=build_photos(1))).status == "sent"
    assert len(server.messages(chat)) == 2 * count + 1


async def test_album_is_found_after_lost_placeholder(server, messages):
    await messages.send("tg:5", "Earlier")
    interrupt_album(server, posted=True)
    server.fail(502, body="Bad Gateway", posted=True, method="sendMessage")
    result = await messages.send("tg:5", "Look", attachments=build_photos(3))
    assert server.texts(5) == ["Earlier", "Look", "", ""]
    assert result.receipt.platform_ids == list_ids(server, 5)[1:]


@pytest.mark.parametrize("missing_index", [0, 2])
async def test_incomplete_album_is_held(server, messages, missing_index):
    await messages.send("tg:5", "Earlier")
    chat = server.chats.get(5)

    def drop_item(message):
        if message["message_id"] == 2 + missing_index:
            del chat.messages[message["message_id"]]

    server.chats.on_post = drop_item
    description = 'Bad Request: failed to send message #1 with the error message "Message was not sent"'
    server.fail(400, description, posted=True, method="sendMediaGroup")
    result = await messages.send("tg:5", "Look", attachments=build_photos(3))
    assert (result.status, len(server.messages(5))) == ("unknown", 3)


async def test_item_of_another_album_is_not_taken_for_a_photo(server, messages):
    await messages.send("tg:5", "Earlier")
    server.chats.web["https://files.invalid/a.png"] = PNG
    item = {"type": "photo", "media": "https://files.invalid/a.png"}
    server.call_as_other_program("sendMediaGroup", chat_id=5, media=[item, item])
    server.fail(502, body="Bad Gateway", method="sendPhoto")
    result = await messages.send("tg:5", attachments=build_photos(1))
    assert (result.status, result.receipt.platform_ids) == ("sent", list_ids(server, 5)[3:])
