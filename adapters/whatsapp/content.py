"""The content of an inbound message, in neutral form."""

from msgspec import Struct, field

from ...domain.content import Attachment, AttachmentKind, Body
from ..support.inbound_text import format_contact, format_content, format_location, format_sticker, join_lines


class _Text(Struct, frozen=True):
    body: str = ""


class _Media(Struct):
    id: str
    mime_type: str = "application/octet-stream"
    caption: str = ""
    filename: str = ""
    voice: bool = False


class _Location(Struct):
    latitude: float
    longitude: float
    name: str | None = None
    address: str | None = None
    url: str | None = None


class _ContactName(Struct, frozen=True):
    formatted_name: str | None = None


class _ContactDetail(Struct):
    phone: str = ""
    wa_id: str = ""
    email: str = ""
    url: str = ""


class _ContactCard(Struct):
    name: _ContactName = _ContactName()
    phones: tuple[_ContactDetail, ...] = ()
    emails: tuple[_ContactDetail, ...] = ()
    urls: tuple[_ContactDetail, ...] = ()

    def format_text(self) -> str:
        phone_numbers = [entry.phone or entry.wa_id for entry in self.phones]
        text = format_contact(self.name.formatted_name, phone_numbers, [entry.email for entry in self.emails])
        return join_lines(text, *(entry.url for entry in self.urls))


class _Product(Struct):
    product_retailer_id: str = ""
    quantity: int = 1
    item_price: int | float | None = None
    currency: str = ""

    def format_text(self) -> str:
        price = "" if self.item_price is None else f" at {self.item_price} {self.currency}"
        return f"{self.quantity} x {self.product_retailer_id}{price}"


class _Order(Struct):
    text: str = ""
    product_items: tuple[_Product, ...] = ()


class _Referral(Struct):
    headline: str = ""
    body: str = ""
    source_url: str = ""


class _Context(Struct, frozen=True):
    id: str | None = None
    author: str | None = field(name="from", default=None)
    referred_product: _Product | None = None


class Content(Struct, kw_only=True):
    """The fields that a message shares with the new version in an edit."""

    context: _Context = _Context()
    text: _Text = _Text()
    image: _Media | None = None
    sticker: _Media | None = None
    video: _Media | None = None
    audio: _Media | None = None
    document: _Media | None = None
    location: _Location | None = None
    contacts: tuple[_ContactCard, ...] = ()
    order: _Order | None = None
    referral: _Referral | None = None

    def create_body(self) -> Body:
        kinds: dict[AttachmentKind, _Media | None] = {
            "image": self.image or self.sticker,
            "video": self.video,
            "voice" if self.audio and self.audio.voice else "audio": self.audio,
            "file": self.document,
        }
        lines, attachments = [self.text.body], []
        for kind, media in kinds.items():
            if media is not None:
                lines.append(format_sticker() if self.sticker else media.caption)
                reference = {"id": media.id}
                attachments.append(Attachment(kind, media.filename or kind, media.mime_type, reference=reference))
        if location := self.location:
            lines.append(format_location(location.latitude, location.longitude, location.name, location.address))
            lines.append(location.url or "")
        lines += [card.format_text() for card in self.contacts]
        if order := self.order:
            lines += [order.text, format_content("Order", *(item.format_text() for item in order.product_items))]
        if product := self.context.referred_product:
            lines.append(format_content("Product", product.product_retailer_id))
        if referral := self.referral:
            lines.append(format_content("Ad", referral.headline, referral.body, referral.source_url))
        return Body(join_lines(*lines), plain=True, attachments=tuple(attachments))
