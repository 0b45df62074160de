"""Contract tests of a message's content."""

from base64 import b64decode
from collections.abc import Sequence

from ...adapters.markdown import escape, measure_length, mention
from ...domain.content import Button, Poll
from ...domain.errors import InvalidMessage
from ...domain.origin import gateway_failure
from ...messages.attachments import File
from .context import CHANNEL, ContractContext, create_unique_text, list_chat_words, require, split_words
from .harness import Seen

PNG = b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==")
MARKUP_LIKE_TEXT = r"*a* _b_ **c** ~d~ ~~e~~ `f` [g](h) <i>j</i> <k> &amp; & \ ||l|| 'm' " + '"n" {o} %s é漢😀'


async def check_text(context: ContractContext) -> None:
    await context.adapter.check()
    await context.send(first := create_unique_text())
    await context.send(second := create_unique_text())
    await context.wait_for_texts(first, second)


async def check_text_limit(context: ContractContext) -> None:
    """The three letters differ in size in every unit, so a wrong `text_unit` overflows with one of them."""
    limit, unit = context.capabilities.text_limit, context.capabilities.text_unit
    for letter in "x", "漢", "😀":
        full_text, start = letter * (limit // measure_length(letter, unit)), len(await context.read_chat())
        fits = measure_length(full_text, "utf8") <= (context.adapter.dialect.max_bytes or 4 * limit)
        if fits or context.capabilities.chunking:
            await context.send(full_text)
            parts = await _wait_for_parts(context, full_text, start)
            require(len(parts) == 1 or not fits, f"{limit} {unit} to fit in one message", len(parts))


async def check_chunking(context: ContractContext) -> None:
    long_text = create_long_text(context)
    result = await context.send(long_text)
    chat = await context.wait_for_words("every word, once and in order", long_text.split())
    has_every_part = len(chat) > 1 and result.receipt and len(result.receipt.parts) == len(chat)
    require(has_every_part, "one receipt part per message", result)


async def check_long_text_is_refused(context: ContractContext) -> None:
    try:
        result = await context.messages.enqueue(context.address, create_long_text(context))
    except InvalidMessage:
        await context.require_final_texts()
    else:
        require(False, "text over the limit to be rejected", result)


async def check_literal_text(context: ContractContext) -> None:
    # On a line protocol, what follows a line break must not become a command.
    lines = f"{create_unique_text()}\nQUIT :one\r\nQUIT :two"
    await context.send(MARKUP_LIKE_TEXT, plain=True)
    await context.send(escape(MARKUP_LIKE_TEXT))
    await context.send(lines, plain=True)
    expected = 2 * split_words(MARKUP_LIKE_TEXT) + split_words(lines)
    await context.wait_for_words(f"the literal text {' '.join(expected)}", expected)


async def check_no_crowd_pings(context: ContractContext) -> None:
    if (ping := context.harness.crowd_ping) is None:
        raise context.harness.create_missing_error("crowd_ping")
    await context.send(f"{ping} one")
    await context.send(f"{ping} two", plain=True)
    await context.send(f"{ping} three", mentions=True)
    await context.send(f"{ping} four", plain=True, mentions=True)
    await context.send(f"{escape(ping)} five", mentions=True)
    expected = [False, False, True, False, False]
    await _wait_for_field(context, "a ping only from the Markdown that allows mentions", "pings", expected)


async def check_user_mention(context: ContractContext) -> None:
    if (user_id := context.harness.sender) is None:
        raise context.harness.create_missing_error("sender")
    if context.harness.mention_address is not None:
        context.address = f"{CHANNEL}:{context.harness.mention_address}"
    markdown = mention(user_id, context.harness.sender_name)
    await context.send(f"{markdown} one")
    await context.send(f"{markdown} two", plain=True, mentions=True)
    await context.send(f"{escape(markdown)} three", mentions=True)
    await context.wait_for_chat(
        f"a mention of {user_id} only from the unescaped Markdown",
        lambda chat: [list(message.mentioned_ids) for message in chat] == [[user_id], [], []],
    )


async def check_receipt_ids(context: ContractContext) -> None:
    results = [await context.send(create_unique_text()), await context.send(create_unique_text())]
    ids = [id for result in results if result.receipt for id in result.receipt.platform_ids]
    require(len(set(ids)) == 2, "an id of its own in each receipt", ids)
    await _wait_for_field(context, f"the ids {ids}", "id", ids)


async def check_upload(context: ContractContext) -> None:
    await context.send(attachments=[File(PNG, "dot.png")])
    await context.wait_for_chat("the file's bytes", lambda chat: _list_files(chat) == [PNG])


async def check_remote_url(context: ContractContext) -> None:
    url = await context.harness.publish("dot.png", PNG)
    await context.send(attachments=[url])
    await context.wait_for_chat(f"the file at {url}", lambda chat: _list_files(chat) in ([PNG], [url]))


async def check_caption(context: ContractContext) -> None:
    full_text = "x" * context.capabilities.caption_limit
    await context.send(full_text, attachments=[await _create_file(context, "dot.png", PNG)])
    chat = await context.wait_for_chat("one file with a caption", lambda chat: len(chat) == 1 and chat[0].file)
    require(chat[0].text == full_text, "a caption of `caption_limit` letters", chat[0].text)


async def check_album(context: ContractContext) -> None:
    contents = [PNG + bytes(index) for index in range(3)]
    files = [await _create_file(context, f"dot{index}.png", content) for index, content in enumerate(contents)]
    expected = (contents, [file.source for file in files])
    await context.send(caption := create_unique_text(), attachments=files)
    await context.wait_for_chat("one album", lambda chat: any(list(message.album) in expected for message in chat))
    await context.wait_for_chat("the album's text, once", lambda chat: list_chat_words(chat).count(caption) == 1)


async def check_voice(context: ContractContext) -> None:
    file = await _create_file(context, "note.ogg", b"OggS" + bytes(60))
    await context.send(attachments=[File(file.source, file.name, "voice")])
    await context.wait_for_chat(
        "a voice note", lambda chat: [message.voice for message in chat if message.file] == [True]
    )


async def check_silent(context: ContractContext) -> None:
    await context.send(create_unique_text(), silent=True)
    await context.send(create_unique_text())
    await _wait_for_field(context, "only the first to be silent", "silent", [True, False])


async def check_buttons(context: ContractContext) -> None:
    longest = Button("Yes", "y" * context.capabilities.button_value_bytes)
    await context.send(question := create_unique_text(), buttons=[longest, "No"])
    await context.wait_for_chat(
        "the buttons", lambda chat: [name for message in chat for name in message.buttons] == ["Yes", "No"]
    )
    await context.wait_for_chat("the buttons' text", lambda chat: question in list_chat_words(chat))


async def check_polls(context: ContractContext) -> None:
    await context.send(poll=Poll(question := create_unique_text(), ("Tea", "Coffee")))
    await context.wait_for_chat(
        "the poll", lambda chat: [list(message.poll) for message in chat] == [[question, "Tea", "Coffee"]]
    )


async def check_native_payloads(context: ContractContext) -> None:
    if not (native := context.harness.native):
        raise context.harness.create_missing_error("native")
    try:
        await context.send(native=native)
    except InvalidMessage:  # Some payloads require a text.
        await context.send(create_unique_text(), native=native)
    await context.wait_for_chat(
        f"{native}", lambda chat: len(chat) == 1 and native.items() <= (chat[0].native or {}).items()
    )


async def check_origin(context: ContractContext) -> None:
    await context.send(plain := create_unique_text())
    long_text = create_long_text(context) if context.capabilities.chunking else create_unique_text()
    await context.send(long_text, origin=gateway_failure("missing_api_key"))
    chat = await context.wait_for_words("every word", [plain, *long_text.split()])
    tags = [message.origin for message in chat]
    require(tags == [None, *["missing_api_key"] * (len(chat) - 1)], "a tag on each part of the notice alone", tags)


def create_long_text(context: ContractContext) -> str:
    """Return a text of 1.5 times `text_limit`."""
    return " ".join(f"w{number:06}" for number in range(context.capabilities.text_limit * 3 // 16 + 1))


async def _wait_for_parts(context: ContractContext, text: str, start: int) -> Sequence[Seen]:
    chat = await context.wait_for_chat("the whole text", lambda chat: "".join(list_chat_words(chat[start:])) == text)
    return chat[start:]


async def _wait_for_field(context: ContractContext, expectation: str, field: str, expected: Sequence[object]) -> None:
    await context.wait_for_chat(expectation, lambda chat: [getattr(message, field) for message in chat] == expected)


async def _create_file(context: ContractContext, name: str, content: bytes) -> File:
    return File(content if context.capabilities.upload else await context.harness.publish(name, content), name)


def _list_files(chat: Sequence[Seen]) -> list[bytes | str]:
    return [message.file for message in chat if message.file]
