"""Reserved tags, `attach_images` and `str` subclasses."""

from enum import Enum, StrEnum

import pytest
from markupsafe import Markup

from sendledger import Button, File, Messages, Poll, escape
from sendledger.adapters.qa import QA
from sendledger.domain.content import Body
from sendledger.domain.errors import InvalidMessage

IMAGE_URL = "https://example.com/a.png"


class SafeString(str):
    def __str__(self):
        return self


@pytest.fixture
async def messages(sqlite_url):
    async with Messages(sqlite_url, {"qa": QA()}, webhooks=None) as messages:
        yield messages


@pytest.fixture
def platform(messages):
    return messages.channels["qa"].platform


@pytest.fixture(
    params=[
        SafeString,
        Markup,
        lambda value: StrEnum("Choice", {"MEMBER": value}).MEMBER,
        lambda value: Enum("Choice", {"MEMBER": value}, type=str).MEMBER,
    ],
    ids=["SafeString", "Markup", "StrEnum", "Enum"],
)
def subclass(request):
    return request.param


@pytest.mark.parametrize(
    "tag", ["by:ops", "BY:ops", "  by:ops", "\xa0\u200bby:ops", "\uff42\uff59\uff1aops", "b\u0443:ops", "by\ua789ops"]
)
async def test_a_tag_with_the_actor_prefix_is_rejected(messages, tag):
    with pytest.raises(InvalidMessage, match="reserved"):
        await messages.send("qa:ann", "Hi", tags=[tag])
    with pytest.raises(InvalidMessage, match="reserved"):
        await messages.broadcast(["qa:ann"], "Hi", key="news", tags=iter([tag]))
    assert await messages.state.list() == []


async def test_with_actor_adds_the_reserved_tag(messages):
    draft = messages.draft("qa:ann", "Hi", tags=["nearby:x", "bye", "byé:"]).with_actor("ops")
    [result] = await messages.enqueue_many([draft])
    assert (await messages.state.get(result.id)).intent.tags == ("nearby:x", "bye", "byé:", "by:ops")


@pytest.mark.parametrize("mode", [None, "partial", "block", "off"])
@pytest.mark.parametrize(("options", "expected"), [({}, []), ({"attach_images": True}, [IMAGE_URL])])
async def test_an_image_is_attached_only_with_attach_images(messages, platform, mode, options, expected):
    text = f"Done ![chart]({IMAGE_URL})"
    if mode is None:
        await messages.send("qa:ann", text, **options)
    else:
        async with messages.live("qa:ann", mode=mode, **options) as live:
            await live.append(text)
    assert [post.file for post in platform.shown() if post.file] == expected


async def test_attach_images_is_rejected_on_an_edit_and_as_a_string(messages):
    result = await messages.send("qa:ann", "Hi")
    with pytest.raises(InvalidMessage, match="attach_images"):
        await messages.edit(result, f"Hi ![chart]({IMAGE_URL})", attach_images=True)
    with pytest.raises(InvalidMessage, match="attach_images must be True or False, not 'no'"):
        await messages.send("qa:ann", "Hi", attach_images="no")


async def test_a_str_subclass_drafts_the_same_intent_as_its_value(messages, subclass):
    def draft_message(convert):
        return messages.draft(
            convert("qa:ann"),
            convert("a < b"),
            key=convert("key&"),
            tags=iter([convert("tag&")]),
            buttons=[convert("<yes>"), Button(convert("<no>"), convert("no&"))],
            poll=Poll(convert("<question>"), (convert("<a>"), convert("<b>"))),
            attachments=[File(b"data", convert("a&b.txt"), convert("file"), convert("text/plain")), convert(IMAGE_URL)],
            native={convert("card"): [{"title": convert("<title>")}]},
            reply_to=convert("7"),
        )

    assert repr(draft_message(subclass)) == repr(draft_message(str))


async def test_a_str_subclass_is_streamed_edited_and_searched_as_its_value(messages, platform, subclass):
    async with messages.live(subclass("qa:ann"), key=subclass("key&"), tags=[subclass("tag&")]) as live:
        await live.progress(subclass("<working>"))
        await live.update(subclass("a < b"))
        await live.append(subclass(" & c"))
    assert platform.texts() == ["a < b & c"]
    summaries = await messages.state.list(to=subclass("qa:ann"), tag=subclass("tag&"), status=subclass("sent"))
    assert [summary.key for summary in summaries] == ["key&"]
    await messages.edit(subclass("key&"), subclass("b > a"))
    assert platform.texts() == ["b > a"]


async def test_a_before_send_hook_can_return_a_str_subclass(messages, platform, subclass):
    @messages.before_send
    def rewrite_message(message):
        text = subclass(f"{message.body.text} < & >")
        return Body(text, True, buttons=((Button(subclass("<yes>")),),)) if message.body.plain else text

    await messages.send("qa:ann", "a")
    await messages.send("qa:ann", "b", plain=True)
    async with messages.live("qa:ann") as live:
        await live.append("c")
    assert platform.texts() == ["a < & >", "b < & >", "c < & >"]


def test_escape_uses_the_string_value(subclass):
    escaped = escape(subclass("<b> & *c*"))
    assert (type(escaped), escaped) == (str, escape("<b> & *c*"))


async def test_a_native_payload_that_contains_itself_is_rejected(messages):
    native = {}
    native["self"] = native
    with pytest.raises(InvalidMessage, match="contains itself"):
        messages.draft("qa:ann", "Hi", native=native)
