"""Plans the units of a send, an edit or a fallback from a channel's capabilities. `Adapter` documents the methods."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, count, groupby, zip_longest

from msgspec.structs import replace

from ...domain.batch import Substituted, Unit
from ...domain.capabilities import Capabilities
from ...domain.content import BUTTON_REFERENCE_PREFIX, Attachment, Body, Button, ButtonRows, format_button_reference
from ...domain.errors import InvalidMessage
from ...domain.receipt import Action, ReceiptPart
from ..markdown import Dialect, Part, has_visible_text, split, split_verbatim

REPEAT_LABEL = "(may be a repeat)"
REPEAT_NOTE = "(the message above may be a repeat)"


def _clear_batch_fields(unit: Unit) -> Unit:
    return replace(unit, index=0, required=True, prepared=None)


def _split_album(unit: Unit) -> list[Unit]:
    return [replace(_clear_batch_fields(unit), album=()), *(Unit("media", attachment=file) for file in unit.album)]


def _replace_buttons(unit: Unit, buttons: ButtonRows) -> list[Unit]:
    """Return `unit` with `buttons`, or no unit if that leaves nothing to send."""
    has_content = buttons or unit.text or unit.attachment or unit.poll or unit.native or unit.action != "send"
    return [replace(unit, buttons=buttons)] if has_content else []


def get_sole_text_unit(units: Sequence[Unit]) -> Unit | None:
    """Return the text unit that has all of the message's own text, if `units`, a complete rendering, has one."""
    text_units = [unit for unit in units if unit.text and not unit.substitute_for]
    return text_units[0] if len(text_units) == 1 and text_units[0].kind == "text" else None


class Renderer:
    def __init__(
        self, capabilities: Capabilities, dialect: Dialect, is_album_item: Callable[[Attachment], bool] | None = None
    ) -> None:
        self._capabilities, self._dialect, self._is_album_item = capabilities, dialect, is_album_item

    def validate(self, body: Body) -> None:
        capabilities = self._capabilities
        if body.buttons and not capabilities.buttons:
            raise InvalidMessage("this channel has no buttons")
        if body.buttons and not (body.attachments or body.poll or self._has_text(body)):
            raise InvalidMessage("buttons need some text, an attachment or a poll")
        if body.anchored and not capabilities.edit and capabilities.guarantee != "exactly_once":
            raise InvalidMessage("an anchored send needs a channel that can edit")
        if body.poll and not capabilities.polls:
            raise InvalidMessage("this channel has no polls")
        if body.native and not capabilities.native_payloads:
            raise InvalidMessage("this channel takes no native payloads")
        if body.attachments and not capabilities.upload and any(not item.url for item in body.attachments):
            raise InvalidMessage("this channel takes no uploads: attach the file by URL")
        if not capabilities.chunking and len(self._split(body, capabilities.text_limit)) > 1:
            raise InvalidMessage(f"the text is over this channel's limit of {capabilities.text_limit}")

    def render(self, message_id: str, body: Body) -> list[Unit]:
        if not (body.attachments or body.buttons or body.poll or body.native):
            return self._render_text(body)
        media = [unit for attachment in body.attachments for unit in self._render_media(attachment)]
        if not body.native:
            media = self._group_albums(media)
        if body.buttons and not body.poll and media and media[-1].album:
            # An album takes no buttons, so the text carries them, or else the last attachment does.
            if texts := self._render_text(body):
                return self.attach_controls(texts, message_id, body) + media
            *album, last = _split_album(media.pop())
            media += [*self._group_albums(album), last]
        if media and media[0].attachment and (caption := self._render_caption(body)):
            units = [replace(media[0], text=caption.text, plain=caption.plain), *media[1:]]
        else:
            units = self._render_text(body) + media
        if body.poll:
            units.append(Unit("card", poll=body.poll))
        if body.native and not units:
            units.append(Unit("card"))
        return self.attach_controls(units, message_id, body)

    def render_edit(self, message_id: str, body: Body, visible: Sequence[ReceiptPart]) -> list[Unit]:
        """Reuse the messages that contain the text, add or remove messages as its length requires, and remove cards."""
        text_parts = [part for part in visible if part.has_body_text]
        cards = [part for part in visible if self._is_native_card(part)]
        if cards and not text_parts:
            text_parts = [replace(cards.pop(0), kind="text")]
        if not text_parts and self._capabilities.caption_limit:
            text_parts = [part for part in visible if part.kind in ("media", "voice")][:1]
        parts = self._split(body, self._capabilities.text_limit)
        removals = [Unit("card", action="delete", target_part=card) for card in cards]
        if text_parts and text_parts[0].kind != "text":
            if caption := self._render_caption(body):
                parts = [caption]
            elif (media := text_parts.pop(0)).captioned:
                removals.append(Unit(media.kind, action="edit", target_part=media))
        if self._capabilities.caption_limit:
            files = [part for part in visible if part.has_controls and part.kind in ("media", "voice")]
            removals += [Unit(file.kind, action="edit", target_part=file) for file in files if file not in text_parts]
        updates: list[Unit] = []
        for part, subject in zip_longest(parts, text_parts):
            if part is None:
                action: Action = "delete" if subject.kind == "text" else "edit"
                removals.append(Unit(subject.kind, action=action, target_part=subject))
            elif subject is None:
                updates.append(Unit("text", part.text, part.plain))
            else:
                updates.append(Unit(subject.kind, part.text, part.plain, action="edit", target_part=subject))
        # Removals go last, so that no text disappears before its replacement is visible.
        return self.attach_controls(updates, message_id, body) + removals

    def render_fallback(self, unit: Unit) -> list[Unit]:
        """Replace rejected markup by plain text, and rejected media by a file or a link."""
        capabilities, plain_text = self._capabilities, unit.text if unit.plain is None else unit.plain
        edits_caption = unit.action == "edit" and unit.kind != "text"
        limit = (edits_caption and capabilities.caption_limit) or capabilities.text_limit
        split_plain = partial(split_verbatim, plain_text, self._dialect, unit=capabilities.text_unit)
        texts = [Unit("text", *part, substitute_for=unit.substitute_for) for part in split_plain(limit)]
        attachment = unit.attachment
        if attachment is not None and attachment.url:
            units = texts + self._render_substitute(attachment.url, "attachment")
        elif attachment is not None:
            file_unit = Unit("media", attachment=replace(attachment, kind="file"))
            parts = split_plain(capabilities.caption_limit) if capabilities.caption_limit else []
            if len(parts) == 1:
                texts, file_unit = [], replace(file_unit, text=parts[0].text, plain=parts[0].plain)
            units = [*texts, file_unit]
        elif unit.action == "edit" and texts:
            units = [replace(unit, text=texts[0].text, plain=texts[0].plain, buttons=(), native=None), *texts[1:]]
        else:
            units = texts
        if units:
            units[-1] = replace(units[-1], buttons=unit.buttons, native=unit.native)
        return [] if [_clear_batch_fields(item) for item in units] == [_clear_batch_fields(unit)] else units

    def split_rejected(self, unit: Unit) -> list[Unit]:
        """Separate the likeliest cause of the rejection from the text: the album, the attachment or the buttons."""
        if unit.album:
            return _split_album(unit)
        unit = _clear_batch_fields(unit)
        if unit.attachment and unit.text:
            caption = Unit("text", unit.text, unit.plain, buttons=unit.buttons)
            return [caption, replace(unit, text="", plain=None, buttons=())]
        buttons = [button for row in unit.buttons for button in row]
        if links := [f"{button.label}: {button.url}" for button in buttons if button.url]:
            rows = (tuple(button for button in row if not button.url) for row in unit.buttons)
            link_units = self._render_substitute("\n".join(links), "buttons")
            return [*_replace_buttons(unit, tuple(filter(None, rows))), *link_units]
        # Buttons need a text of their own. If they are rejected again, the result reports the platform's error.
        labels = self._render_substitute(" / ".join(button.label for button in buttons), "buttons")
        if not labels or labels[-1].text == unit.text:
            return []
        return [*_replace_buttons(unit, ()), replace(labels[-1], buttons=unit.buttons)]

    def label_repeat(self, unit: Unit) -> list[Unit]:
        """Put the label in the unit's own text if it fits, and otherwise in a separate message after it."""
        label = self._render_literal(REPEAT_LABEL)
        if unit.action != "send" or unit.text.startswith(label.text):
            return []
        capabilities = self._capabilities
        limit = capabilities.text_limit if unit.kind == "text" else capabilities.caption_limit if unit.attachment else 0
        plain = f"{REPEAT_LABEL}\n{unit.text if unit.plain is None else unit.plain}".strip()
        text = f"{label.text}{self._dialect.line_break}{unit.text}" if unit.text else label.text
        # The markup's UTF-8 length is an upper bound on the length that any platform counts.
        if len(text.encode()) <= limit and plain.count("\n") < (self._dialect.max_lines or limit):
            return [replace(unit, text=text, plain=None if plain == text else plain, prepared=None)]
        note = self._render_literal(REPEAT_NOTE)
        return [unit, Unit("text", note.text, note.plain, required=False)]

    def _is_native_card(self, part: ReceiptPart) -> bool:
        """A receipt of format 1 lacks `has_controls`, so on a channel with polls its card counts as a poll."""
        capabilities = self._capabilities
        return part.kind == "card" and capabilities.native_payloads and (part.has_controls or not capabilities.polls)

    def _has_text(self, body: Body) -> bool:
        return has_visible_text(body.text, self._dialect, plain=body.plain)

    def _split(self, body: Body, limit: int) -> list[Part]:
        return split(
            body.text, self._dialect, limit, self._capabilities.text_unit, plain=body.plain, mentions=body.mentions
        )

    def _render_text(self, body: Body) -> list[Unit]:
        return [Unit("text", text, plain) for text, plain in self._split(body, self._capabilities.text_limit)]

    def _render_literal(self, text: str) -> Part:
        return self._split(Body(text, plain=True), self._capabilities.text_limit)[0]

    def _render_caption(self, body: Body) -> Part | None:
        parts = self._split(body, self._capabilities.caption_limit) if self._capabilities.caption_limit else []
        return parts[0] if len(parts) == 1 else None

    def _render_substitute(self, text: str, substitute_for: Substituted) -> list[Unit]:
        return [replace(unit, substitute_for=substitute_for) for unit in self._render_text(Body(text, plain=True))]

    def _render_media(self, attachment: Attachment) -> list[Unit]:
        if attachment.url and not self._capabilities.remote_url:
            return self._render_substitute(attachment.url, "attachment")
        if attachment.kind == "voice" and not self._capabilities.voice:
            attachment = replace(attachment, kind="audio")
        return [Unit("voice" if attachment.kind == "voice" else "media", attachment=attachment)]

    def _group_albums(self, media: list[Unit]) -> list[Unit]:
        """Merge each run of album items into as few units as `album_limit` allows."""
        limit, is_album_item = self._capabilities.album_limit, self._is_album_item
        if limit < 2 or is_album_item is None:
            return media
        return [
            replace(first, album=tuple(file for unit in others for file in unit.attachments))
            for is_album, run in groupby(media, lambda unit: bool(unit.attachment and is_album_item(unit.attachment)))
            for first, *others in batched(run, limit if is_album else 1, strict=False)
        ]

    def attach_controls(self, units: list[Unit], message_id: str, body: Body) -> list[Unit]:
        if units and (body.buttons or body.native):
            units[-1] = replace(units[-1], buttons=self._encode_buttons(message_id, body.buttons), native=body.native)
        return units

    def _encode_buttons(self, message_id: str, rows: ButtonRows) -> ButtonRows:
        """Give each button without a URL a value that fits: its own, or a reference to the stored value."""
        ordinals = count()

        def encode_button(button: Button) -> Button:
            ordinal = next(ordinals)
            if button.url:
                return button
            value = button.value or button.label
            if len(value.encode()) > self._capabilities.button_value_bytes or value.startswith(BUTTON_REFERENCE_PREFIX):
                value = format_button_reference(message_id, ordinal)
            return Button(button.label, value)

        return tuple(tuple(encode_button(button) for button in row) for row in rows)
