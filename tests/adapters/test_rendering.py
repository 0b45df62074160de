import pytest

from sendledger.adapters.markdown import TELEGRAM_HTML, Dialect
from sendledger.adapters.support.renderer import REPEAT_LABEL, REPEAT_NOTE, Renderer
from sendledger.domain.batch import Unit
from sendledger.domain.capabilities import Capabilities
from sendledger.domain.content import Attachment, Body, Button, Poll, format_button_reference
from sendledger.domain.errors import InvalidMessage
from sendledger.domain.receipt import ReceiptPart

PHOTO = Attachment("image", "a.png", digest="d")
REMOTE = Attachment("image", "a.png", url="https://e.com/a.png")
POLL = Poll("Tea?", ("yes", "no"))
BUTTONS = ((Button("Go", "go"),),)
LONG = "a" * 30 + " " + "b" * 30
FIRST, SECOND = ReceiptPart("1"), ReceiptPart("2")
CAPTIONED = ReceiptPart("3", kind="media", captioned=True)


def create_renderer(dialect=TELEGRAM_HTML, **capabilities):
    return Renderer(Capabilities(**{"text_limit": 50, **capabilities}), dialect)


@pytest.mark.parametrize(
    ("body", "capabilities", "cause"),
    [
        (Body("a", buttons=BUTTONS), {}, "no buttons"),
        (Body(" ", buttons=BUTTONS), {"buttons": True}, "need some text"),
        (Body("```\n```", buttons=BUTTONS), {"buttons": True}, "need some text"),
        (Body(poll=POLL), {}, "no polls"),
        (Body(native={"a": 1}), {}, "no native"),
        (Body(attachments=(PHOTO,)), {}, "no uploads"),
        (Body(LONG), {"chunking": False}, "limit of 50"),
    ],
)
def test_unsupported_content_is_rejected(body, capabilities, cause):
    with pytest.raises(InvalidMessage, match=cause):
        create_renderer(**capabilities).validate(body)


def test_controls_attach_to_last_unit():
    assert create_renderer().render("m", Body("**a**")) == [Unit("text", "<b>a</b>", "a")]
    assert create_renderer().render("m", Body(" ")) == []
    assert create_renderer().render("m", Body(LONG, buttons=BUTTONS, native={"a": 1})) == [
        Unit("text", "a" * 30),
        Unit("text", "b" * 30, buttons=BUTTONS, native={"a": 1}),
    ]


def test_text_is_caption_only_within_caption_limit():
    renderer = create_renderer(upload=True, caption_limit=10)
    assert renderer.render("m", Body("a", attachments=(PHOTO,))) == [Unit("media", "a", attachment=PHOTO)]
    assert renderer.render("m", Body("a" * 11, attachments=(PHOTO,))) == [
        Unit("text", "a" * 11),
        Unit("media", attachment=PHOTO),
    ]


def test_media_degrades_to_capabilities():
    voice = Body(attachments=(Attachment("voice", "v", digest="d"),))
    assert create_renderer().render("m", Body(attachments=(REMOTE,))) == [
        Unit("text", REMOTE.url, substitute_for="attachment")
    ]
    assert create_renderer(voice=True).render("m", voice)[0].kind == "voice"
    assert create_renderer().render("m", voice) == [Unit("media", attachment=Attachment("audio", "v", digest="d"))]


def test_poll_or_native_payload_alone_is_card():
    assert create_renderer().render("m", Body(poll=POLL)) == [Unit("card", poll=POLL)]
    assert create_renderer().render("m", Body(native={"a": 1})) == [Unit("card", native={"a": 1})]


def test_oversized_or_reserved_button_value_becomes_reference():
    link = Button("Open", url="https://e.com")
    rows = ((link, Button("Ok")), (Button("Long", "é" * 33), Button("Odd", "sl:x")))
    assert create_renderer().render("m", Body("a", buttons=rows))[0].buttons == (
        (link, Button("Ok", "Ok")),
        (Button("Long", format_button_reference("m", 2)), Button("Odd", format_button_reference("m", 3))),
    )


def test_edit_reuses_messages_then_adds_or_deletes():
    assert create_renderer().render_edit("m", Body(LONG), [FIRST]) == [
        Unit("text", "a" * 30, action="edit", target_part=FIRST),
        Unit("text", "b" * 30),
    ]
    assert create_renderer().render_edit("m", Body("a"), [FIRST, SECOND]) == [
        Unit("text", "a", action="edit", target_part=FIRST),
        Unit("text", action="delete", target_part=SECOND),
    ]


def test_caption_is_cleared_after_longer_text_is_sent():
    renderer = create_renderer(caption_limit=10)
    assert renderer.render_edit("m", Body("a"), [CAPTIONED]) == [
        Unit("media", "a", action="edit", target_part=CAPTIONED)
    ]
    assert renderer.render_edit("m", Body("a" * 11), [CAPTIONED]) == [
        Unit("text", "a" * 11),
        Unit("media", action="edit", target_part=CAPTIONED),
    ]


def test_edit_neither_deletes_media_nor_clears_absent_caption():
    renderer = create_renderer(caption_limit=10)
    assert renderer.render_edit("m", Body("a"), [FIRST, CAPTIONED])[1] == Unit(
        "media", action="edit", target_part=CAPTIONED
    )
    assert renderer.render_edit("m", Body("a" * 11), [ReceiptPart("4", kind="media")]) == [Unit("text", "a" * 11)]


def test_rejected_markup_falls_back_to_complete_plain_text():
    url = "https://e.com/" + "x" * 30
    (unit,) = create_renderer().render("m", Body(f"[some label]({url})", buttons=BUTTONS))
    assert create_renderer().render_fallback(unit) == [
        Unit("text", "some label"),
        Unit("text", f"({url})", buttons=BUTTONS),
    ]


def test_rejected_edit_falls_back_to_edit():
    unit = Unit("text", "<b>a</b>", "a", action="edit", target_part=FIRST)
    assert create_renderer().render_fallback(unit) == [Unit("text", "a", action="edit", target_part=FIRST)]


def test_caption_fallback_overflows_into_new_message():
    unit = Unit("media", "<b>x</b>", "aaaaaa bbbbbb", action="edit", target_part=CAPTIONED)
    assert create_renderer(caption_limit=10).render_fallback(unit) == [
        Unit("media", "aaaaaa", action="edit", target_part=CAPTIONED),
        Unit("text", "bbbbbb"),
    ]


def test_rejected_media_falls_back_to_link_or_file():
    assert create_renderer().render_fallback(Unit("media", "a", attachment=REMOTE)) == [
        Unit("text", "a"),
        Unit("text", REMOTE.url, substitute_for="attachment"),
    ]
    assert create_renderer(caption_limit=10).render_fallback(Unit("media", "a", attachment=PHOTO)) == [
        Unit("media", "a", attachment=Attachment("file", "a.png", digest="d"))
    ]


@pytest.mark.parametrize(
    "unit",
    [
        Unit("text", "a", index=3, required=False),
        Unit("text", "a", action="edit", target_part=FIRST, index=2),
        Unit("card", poll=POLL),
        Unit("text", action="delete", target_part=FIRST),
    ],
)
def test_no_fallback_if_it_equals_the_unit(unit):
    assert create_renderer().render_fallback(unit) == []


def test_split_of_card_with_only_buttons_has_no_empty_unit():
    assert create_renderer().split_rejected(Unit("card", buttons=BUTTONS)) == [
        Unit("text", "Go", buttons=BUTTONS, substitute_for="buttons")
    ]


def test_fallback_keeps_allowed_mentions():
    class MentionDialect(Dialect):
        def neutralize_mass_mentions(self, text):
            return text.replace("@all", "all")

    allowed = Unit("text", "*@all*", "@all")
    assert create_renderer(MentionDialect()).render_fallback(allowed) == [Unit("text", "@all")]


def test_duplicate_label_is_added_once():
    (labelled,) = create_renderer().label_repeat(Unit("text", "<b>a</b>", "a", prepared={"id": 1}))
    assert labelled == Unit("text", f"{REPEAT_LABEL}\n<b>a</b>", f"{REPEAT_LABEL}\na")
    assert create_renderer().label_repeat(labelled) == []
    assert create_renderer().label_repeat(Unit("text", "a")) == [Unit("text", f"{REPEAT_LABEL}\na")]


def test_duplicate_label_that_does_not_fit_is_separate_message():
    class SingleLineDialect(Dialect):
        max_lines = 1

    note = Unit("text", REPEAT_NOTE, required=False)
    for dialect, unit in [(TELEGRAM_HTML, Unit("text", "a" * 50)), (SingleLineDialect(), Unit("text", "a"))]:
        assert create_renderer(dialect).label_repeat(unit) == [unit, note]
