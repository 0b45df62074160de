"""The messages: a seeded mix of prose, Markdown and other scripts, 200 bytes each, for every implementation."""

from collections.abc import Sequence
from random import Random

MESSAGE_BYTES = 200

_NAMES = ("Amara", "Björn", "Chen", "Dolores", "Emeka", "Farah", "José", "Kavya", "Noor", "Tom")
_THINGS = ("invoice", "parcel", "booking", "report", "refund", "prescription", "spare key", "contract", "ticket")
_DAYS = ("today", "tomorrow", "on Monday", "on Friday", "next week", "this evening")
_SENTENCES = (
    "Hi {name}, your {thing} is ready to collect {day}.",
    "We couldn't reach {name} about the {thing}, so we'll try again {day}.",
    "Order {number} left the depot at {hour}:30 and should arrive {day}.",
    "Could you confirm the {thing} before {hour} o'clock?",
    "Thanks for waiting!",
    "The total comes to ${number}.50 (tax included).",
    '{name} wrote: "The {thing} looks fine to me."',
    "If that doesn't suit you, reply here and we'll find another time.",
    "There is a follow-up call with {name} {day}; it takes about {hour} minutes.",
    "Sorry about the delay, the {thing} needed a second look.",
    "Usage is up {hour}% since the last {thing}.",
    "Nothing else is needed from you for now.",
)
_MARKDOWN_BLOCKS = (
    "**Order {number}** is ready {day}.",
    "Run `make deploy TAG={number}` first.",
    "See [the {thing}](https://example.com/{number}).",
    "_Assigned to {name}_, due {day}.",
    "- {thing}: **{hour}**\n- owner: {name}",
    "1. Open the {thing}\n2. Press **Confirm**",
    "```\nerror {number}: timeout\n```",
    "> {name} approved the {thing}",
    "~~{hour}:00~~ is now {hour}:30.",
)
_SENTENCES_BY_SCRIPT = (
    (
        "Заказ {number} уже в пути.",
        "Курьер позвонит вам до {hour}:30.",
        "Спасибо, что выбрали нас!",
        "Чек во вложении.",
    ),
    (
        "注文{number}を発送しました。",
        "{hour}時までにご確認ください。",
        "お待たせしてすみません🙏",
        "領収書を添付します。",
    ),
    ("طلبك رقم {number} في الطريق.", "سيتصل بك المندوب قبل الساعة {hour}.", "شكرا لانتظارك 👍🏽", "الفاتورة مرفقة."),
    ("ऑर्डर {number} भेज दिया गया है।", "कृपया {hour} बजे तक पुष्टि करें।", "धन्यवाद 🎉", "रसीद संलग्न है।"),
)


def create_texts(count: int) -> list[str]:
    """Return 50% English prose, 30% Markdown and 20% prose in other scripts, in a random order."""
    random = Random(0)
    factories = random.choices((_create_prose, _create_markdown, _create_non_latin), (5, 3, 2), k=count)
    return [create_text(random) for create_text in factories]


def create_prose_texts(count: int) -> list[str]:
    random = Random(0)
    return [_create_prose(random) for _ in range(count)]


def _create_prose(random: Random) -> str:
    return _fit_size(" ".join(_fill_templates(random, random.sample(_SENTENCES, 7))))


def _create_markdown(random: Random) -> str:
    blocks = _fill_templates(random, random.sample(_MARKDOWN_BLOCKS, random.randint(1, 3)))
    return _fit_size("\n\n".join([*blocks, _create_prose(random)]))


def _create_non_latin(random: Random) -> str:
    sentences = random.choice(_SENTENCES_BY_SCRIPT)
    return _fit_size(" ".join(_fill_templates(random, random.sample(sentences, len(sentences)) * 2)))


def _fill_templates(random: Random, templates: Sequence[str]) -> list[str]:
    return [
        template.format(
            name=random.choice(_NAMES),
            thing=random.choice(_THINGS),
            day=random.choice(_DAYS),
            number=random.randrange(100, 100_000),
            hour=random.randrange(2, 13),
        )
        for template in templates
    ]


def _fit_size(text: str) -> str:
    truncated = text.encode()[: MESSAGE_BYTES - 1].decode(errors="ignore").rstrip()
    return truncated + "." * (MESSAGE_BYTES - len(truncated.encode()))
