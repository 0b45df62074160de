"""Albums, and what reaches the chat when the platform rejects one part of a message."""

import pytest

from sendledger import Button, File, Messages
from sendledger.adapters import Adapter, Capabilities, ReceiptPart, refused
from sendledger.adapters.markdown import TELEGRAM_HTML
from tests.support.wait import wait_until

LINK = Button("Open", url="https://example.com/a")


class SelectivePlatform(Adapter):
    """Rejects the units that match `is_rejected`. `posted` has the text, file names and button labels of the others."""

    type = "selective"
    dialect = TELEGRAM_HTML
    capabilities = Capabilities(
        text_limit=100,
        caption_limit=20,
        album_limit=3,
        upload=True,
        remote_url=True,
        buttons=True,
        edit=True,
        delete=True,
    )

    def __init__(self, is_rejected=lambda unit: False, kind="invalid_payload"):
        super().__init__()
        self.is_rejected, self.kind, self.posted, self.keys = is_rejected, kind, [], []

    async def send(self, call):
        unit = call.unit
        self.keys.append(call.key)
        if self.is_rejected(unit):
            raise refused(self.kind, "rejected")
        labels = [button.label for row in unit.buttons for button in row]
        self.posted.append((unit.text, "".join(file.name[0] for file in unit.attachments), *labels))
        return [ReceiptPart(f"{len(self.posted)}.{index}") for index in range(len(unit.attachments) or 1)]

    async def edit(self, call, subject):
        if self.is_rejected(call.unit):
            raise refused(self.kind, "rejected")
        self.posted.append(("edit", subject.platform_id, call.unit.text))

    async def delete(self, call, subject):
        self.posted.append(("delete", subject.platform_id))


def create_images(names):
    return [File(b"image", f"{name}.png") for name in names]


@pytest.fixture
def send(tmp_path):
    async def send_message(adapter, text, **options):
        async with Messages(f"sqlite:///{tmp_path}/ledger.db", {"chat": adapter}) as messages:
            return await messages.send("chat:ann", text, **options)

    return send_message


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Look", {"attachments": create_images("abcd")}, [("Look", "abc"), ("", "d")]),
        ("x" * 21, {"attachments": create_images("ab")}, [("x" * 21, ""), ("", "ab")]),
        (
            "",
            {"attachments": [*create_images("ab"), File(b"1", "n.txt"), *create_images("c")]},
            [("", "ab"), ("", "n"), ("", "c")],
        ),
        ("Which?", {"attachments": create_images("ab"), "buttons": ["A"]}, [("Which?", "", "A"), ("", "ab")]),
        ("", {"attachments": create_images("abc"), "buttons": ["A"]}, [("", "ab"), ("", "c", "A")]),
    ],
)
async def test_consecutive_images_are_grouped(send, text, options, expected):
    adapter = SelectivePlatform()
    assert (await send(adapter, text, **options)).status == "sent"
    assert adapter.posted == expected


async def test_edit_of_album_changes_only_its_caption(tmp_path):
    adapter = SelectivePlatform()
    async with Messages(f"sqlite:///{tmp_path}/ledger.db", {"chat": adapter}) as messages:
        result = await messages.send("chat:ann", "Old", attachments=create_images("abc"))
        await messages.edit(result, "New")
    assert result.receipt.platform_ids == ("1.0", "1.1", "1.2")
    assert adapter.posted[1:] == [("edit", "1.0", "New")]


@pytest.mark.parametrize(
    ("is_rejected", "options", "status", "expected"),
    [
        (lambda unit: unit.album, {"attachments": create_images("ab")}, "sent", [("<b>Hi</b>", "a"), ("", "b")]),
        (lambda unit: unit.attachment, {"attachments": create_images("ab")}, "partial_failed", [("Hi", "")]),
        (
            lambda unit: unit.attachment,
            {"attachments": create_images("a"), "buttons": ["Go"]},
            "partial_failed",
            [("Hi", "", "Go")],
        ),
        (
            lambda unit: any(LINK in row for row in unit.buttons),
            {"buttons": [LINK, "Go"]},
            "sent",
            [("Hi", "", "Go"), ("Open: https://example.com/a", "")],
        ),
        (lambda unit: unit.buttons, {"buttons": ["Yes", "No"]}, "partial_failed", [("Hi", "")]),
        (
            lambda unit: unit.buttons and "Hi" in unit.text,
            {"buttons": ["Yes", "No"]},
            "sent",
            [("Hi", ""), ("Yes / No", "", "Yes", "No")],
        ),
        (lambda unit: True, {"attachments": create_images("abc"), "buttons": [LINK, "Go"]}, "failed", []),
    ],
)
async def test_text_is_posted_despite_rejected_attachment_or_button(send, is_rejected, options, status, expected):
    adapter = SelectivePlatform(is_rejected)
    assert (await send(adapter, "**Hi**", **options)).status == status
    assert adapter.posted == expected
    assert len(set(adapter.keys)) == len(adapter.keys)


async def test_text_before_buttons_is_posted_despite_rejected_album(send):
    adapter = SelectivePlatform(lambda unit: unit.attachment)
    assert (await send(adapter, "Which?", attachments=create_images("ab"), buttons=["A"])).status == "partial_failed"
    assert adapter.posted == [("Which?", "", "A")]


async def test_text_is_posted_in_chat_that_forbids_media(send):
    adapter = SelectivePlatform(lambda unit: unit.attachment, "permission")
    result = await send(adapter, "**Hi**", attachments=create_images("ab"))
    assert (result.status, result.failure.kind) == ("partial_failed", "permission")
    assert adapter.posted == [("<b>Hi</b>", "")]


async def test_edit_keeps_link_that_replaced_attachment(tmp_path):
    adapter = SelectivePlatform(lambda unit: unit.attachment)
    async with Messages(f"sqlite:///{tmp_path}/ledger.db", {"chat": adapter}) as messages:
        result = await messages.send("chat:ann", "Old", attachments=["https://example.com/a.png"])
        await messages.edit(result, "New")
    assert adapter.posted == [("Old", ""), ("https://example.com/a.png", ""), ("edit", "1.0", "New")]


@pytest.mark.parametrize(
    ("is_rejected", "options", "expected"),
    [
        (lambda unit: unit.buttons, {"buttons": ["Yes"]}, [("Hello", ""), ("delete", "1.0")]),
        (lambda unit: unit.attachment, {"attachments": create_images("a")}, [("Hello", ""), ("delete", "1.0")]),
        (
            lambda unit: unit.action == "send",
            {"buttons": ["Yes"], "fresh": True},
            [("edit", "1.0", "Hello\n(interrupted)")],
        ),
    ],
)
async def test_failed_final_replaces_preview_only_if_its_text_is_posted(tmp_path, is_rejected, options, expected):
    adapter, options = SelectivePlatform(), dict(options)
    is_fresh = options.pop("fresh", False)
    async with Messages(f"sqlite:///{tmp_path}/ledger.db", {"chat": adapter}) as messages:
        async with messages.live("chat:ann", **options) as live:
            await live.append("Hello")
            await wait_until(lambda: any("Hello" in call for call in adapter.posted))
            adapter.is_rejected, preview_call_count = is_rejected, len(adapter.posted)
            await live.finish(fresh=is_fresh)
        await messages.until_idle()
    assert adapter.posted[preview_call_count:] == expected
