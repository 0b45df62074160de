"""Seeded Markdown documents, with the blocks of a long answer or a README in varied sizes."""

from collections.abc import Callable
from random import Random

_WORDS = """
    the the the a a of of to to and and in is that for it with as on be this by or not are from when each can you if
    request server value retry message queue worker file option error result cache client schedule account invoice
    connection timeout default returns stores checks before after every other first only also must usually doesn't
    configuration deployment follow-up read-only 3 20 1.5 80% (optional) "quoted" and/or café — R&D
""".split()  # noqa: SIM905
_IDENTIFIERS = ("max_retries", "Client.send()", "--dry-run", "config.toml", "List<int>", "a && b", "GET /v1/items")
_NON_LATIN_SENTENCES = ("Проверьте настройки сервера.", "設定を確認してください。", "راجع الإعدادات.", "Done ✅ 🎉")
_CODE_LINES = (
    "def fetch_items(client, *, limit=100):",
    "    if len(items) < limit and not done:",
    '        print(f"{name}: {count}\\n")',
    "    return [item.id for item in items]",
    "export PATH=$HOME/bin:$PATH",
    "total = price * quantity",
    "# Retry three times",
    "",
)


def create_document(seed: int, byte_count: int) -> str:
    """Return whole blocks that have at least `byte_count` bytes of UTF-8."""
    random = Random(seed)
    blocks: list[str] = []
    while byte_count > 0:
        (create_block,) = random.choices(list(_BLOCK_WEIGHTS), list(_BLOCK_WEIGHTS.values()))
        blocks.append(create_block(random) + "\n\n")
        byte_count -= len(blocks[-1].encode())
    return "".join(blocks)


def create_nested_list(byte_count: int) -> str:
    """Return a list of at least `byte_count` bytes, with items of one to three words, up to six levels deep."""
    random = Random(0)
    lines: list[str] = []
    depth = 0
    while byte_count > 0:
        lines.append(f"{'  ' * depth}- {_create_phrase(random, 3)}\n")
        byte_count -= len(lines[-1].encode())
        depth = random.randint(max(0, depth - 2), min(5, depth + 1))
    return "".join(lines)


def _create_phrase(random: Random, max_word_count: int) -> str:
    return " ".join(random.choices(_WORDS, k=random.randint(1, max_word_count)))


def _create_sentence(random: Random) -> str:
    if random.random() < 0.05:
        return random.choice(_NON_LATIN_SENTENCES)
    phrase = _create_phrase(random, 3)
    variants = (
        phrase,
        f"**{phrase}**",
        f"`{random.choice(_IDENTIFIERS)}`",
        f"[{phrase}](https://example.com/docs/{random.randrange(1000)}?tab=usage&page=2)",
        f"*{phrase}*",
        f"~~{phrase}~~",
    )
    (middle,) = random.choices(variants, (45, 18, 20, 10, 6, 1))
    return f"{_create_phrase(random, 10).capitalize()} {middle} {_create_phrase(random, 10)}."


def _create_paragraph(random: Random) -> str:
    return random.choice("  \n").join(_create_sentence(random) for _ in range(random.randint(1, 5)))


def _create_heading(random: Random) -> str:
    return f"{'#' * random.randint(1, 3)} {_create_phrase(random, 5).capitalize()}"


def _create_list(random: Random) -> str:
    is_ordered, lines = random.random() < 0.4, []
    for number in range(1, random.randint(3, 7)):
        lines.append(f"{f'{number}.' if is_ordered else '-'} {_create_sentence(random)}")
        lines += [f"   - {_create_phrase(random, 8)}" for _ in range(random.choice((0, 0, 0, 2)))]
    return "\n".join(lines)


def _create_code_block(random: Random) -> str:
    lines = random.choices(_CODE_LINES, k=random.randint(2, 14))
    return "\n".join([f"```{random.choice(('python', 'sh', ''))}", *lines, "```"])


def _create_quote(random: Random) -> str:
    return "> " + _create_paragraph(random).replace("\n", "\n> ")


def _create_table(random: Random) -> str:
    column_count = random.randint(2, 4)
    rows = [[_create_phrase(random, 3) for _ in range(column_count)] for _ in range(random.randint(3, 8))]
    rows.insert(1, ["---"] * column_count)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


_BLOCK_WEIGHTS: dict[Callable[[Random], str], int] = {
    _create_paragraph: 45,
    _create_heading: 17,
    _create_list: 18,
    _create_code_block: 11,
    _create_quote: 5,
    _create_table: 4,
}
