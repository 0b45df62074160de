import asyncio
import json
from contextlib import asynccontextmanager, suppress
from datetime import date

import pytest
from aiogram import Bot, Dispatcher, methods
from aiogram.client.default import DefaultBotProperties
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import TelegramAPIError, TelegramBadRequest, TelegramForbiddenError
from aiogram.fsm.storage.base import StorageKey
from aiogram.fsm.storage.memory import MemoryStorage
from aiogram.types import (
    BufferedInputFile,
    InlineKeyboardButton,
    InlineKeyboardMarkup,
    InputMediaPhoto,
    Message,
    ReplyKeyboardRemove,
)

from sendledger import InvalidConfig, Messages
from sendledger.messages.aiogram import run_polling
from sendledger.messages.aiogram.fsm import RollbackFSMContext
from sendledger.messages.aiogram.middleware import DURABLE_METHODS
from tests.support.engines import FAST_RETRY
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until
from tests.system.docs.pages import ROOT

KEYBOARD = InlineKeyboardMarkup(inline_keyboard=[[InlineKeyboardButton(text="Go", callback_data="go")]])
PERSON = {"id": 7, "is_bot": False, "first_name": "Ann"}


class Harness:
    def __init__(self, server, database):
        self.server, self.database, self.dispatcher = server, database, Dispatcher()
        self.state = Messages(database).state
        session = AiohttpSession(api=TelegramAPIServer.from_base(server.url))
        self.bot = Bot(TOKEN, session, DefaultBotProperties(parse_mode="HTML"))

    @asynccontextmanager
    async def run_polling_task(self, **options):
        options = FAST_RETRY | {"rate_limit": False, "handle_signals": False} | options
        task = asyncio.create_task(run_polling(self.dispatcher, self.bot, self.database, **options))
        try:
            await wait_until(lambda: self.server.calls("getUpdates") or task.done())
            yield
        finally:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    async def wait_for_count(self, status, count=1):
        async def has_count():
            return (await self.state.counts()).get(status) == count

        await wait_until(has_count)


@pytest.fixture
async def harness(sqlite_url):
    async with TelegramServer() as server:
        yield Harness(server, sqlite_url)


async def test_rerun_returns_same_messages_without_resending(harness):
    runs = []

    @harness.dispatcher.message()
    async def handler(message, bot):
        text = await message.reply(f"<b>Run</b> {len(runs)}", reply_markup=KEYBOARD)
        file = await message.answer_document(BufferedInputFile(b"bytes", "a.txt"), caption="NO_REPLY")
        elsewhere = await bot.send_message(9, f"Run {len(runs)}")
        await elsewhere.edit_text("Edited")
        runs.append([text, file, elsewhere])
        if len(runs) == 1:
            raise RuntimeError("once")

    async with harness.run_polling_task():
        harness.server.say(7, "/start@another_bot")
        await harness.wait_for_count("handled")
    first, second = runs
    assert first == second and all(isinstance(message, Message) for message in second)
    assert (second[0].html_text, second[0].reply_to_message.message_id) == ("<b>Run</b> 0", 1)
    assert harness.server.texts(7) == ["Run 0", "NO_REPLY"] and harness.server.texts(9) == ["Edited"]
    assert harness.server.messages(7)[0]["reply_markup"] == KEYBOARD.model_dump(exclude_none=True)
    assert harness.server.chats.files[second[1].document.file_id] == ("a.txt", b"bytes")


async def test_every_update_type_reaches_dispatcher_unanswered(harness):
    seen = []

    @harness.dispatcher.inline_query()
    @harness.dispatcher.message()
    async def record_event(event, bot):
        seen.append(await bot.send_message(7, type(event).__name__))

    @harness.dispatcher.callback_query()
    async def handle_click(press):
        return press.answer(press.data)

    async with harness.run_polling_task():
        harness.server.inject({"inline_query": {"id": "1", "from": PERSON, "query": "q", "offset": ""}})
        harness.server.say(-5, new_chat_members=[PERSON])
        harness.server.press(-5, 1, "go")
        await harness.wait_for_count("handled", 3)
    assert sorted(message.text for message in seen) == ["InlineQuery", "Message"]
    assert sorted(harness.server.updates.allowed) == ["callback_query", "inline_query", "message"]
    assert [request["text"] for request in harness.server.calls("answerCallbackQuery")] == ["go"]


async def test_rejection_raises_aiogram_error_without_rerun(harness):
    errors = []

    @harness.dispatcher.message()
    async def handler(message):
        try:
            await message.answer("Hello")
        except TelegramForbiddenError as error:
            errors.append(error.message)
            raise

    harness.server.configure(7, blocked=True)
    async with harness.run_polling_task():
        harness.server.say(7, "hi")
        await harness.wait_for_count("handled")
    assert errors == ["Forbidden: bot was blocked by the user"]
    assert (await harness.state.counts())["failed"] == 1


@pytest.mark.parametrize("posted", [True, False])
@pytest.mark.parametrize(
    ("text", "options", "shown"),
    [
        ("First", {}, "First"),
        ("<b>1</b> &lt; 2", {"parse_mode": "HTML"}, "1 < 2"),
        ("Pick one", {"reply_markup": ReplyKeyboardRemove()}, "Pick one"),
    ],
)
@pytest.mark.usefixtures("idle_clock")
async def test_handler_gets_the_message_of_an_interrupted_reply(harness, text, options, shown, posted):
    @harness.dispatcher.message()
    async def handler(message):
        first = await message.answer(text, **options)
        await message.answer(f"{first.message_id}: {first.text}", parse_mode=None)

    harness.server.fail(drop=True, posted=posted)
    async with harness.run_polling_task(timeout=1, settle=0):
        harness.server.say(7, "hi")
        await harness.wait_for_count("handled")
    assert harness.server.texts(7) == [shown, f"{harness.server.messages(7)[0]['message_id']}: {shown}"]


@pytest.mark.usefixtures("idle_clock")
async def test_each_album_item_reaches_dispatcher_and_interrupted_album_is_found(harness):
    albums = []

    @harness.dispatcher.message()
    async def handler(message):
        photo = BufferedInputFile(b"\x89PNG", "a.png")
        media = [InputMediaPhoto(media=photo, caption=caption) for caption in (message.caption, None, None)]
        albums.append([item.message_id for item in await message.answer_media_group(media)])

    harness.server.fail(drop=True, posted=True)
    async with harness.run_polling_task(timeout=1, settle=0):
        for caption in "ab":
            harness.server.say(7, caption=caption, media_group_id="1")
        await harness.wait_for_count("handled", 2)
    assert harness.server.texts(7) == ["a", "", "", "b", "", ""]
    assert albums[0] + albums[1] == [message["message_id"] for message in harness.server.messages(7)]


async def test_reply_to_business_message_is_in_its_conversation(harness):
    @harness.dispatcher.business_message()
    async def handler(message):
        await message.answer("Hello")

    message = {"message_id": 1, "date": 1, "chat": {"id": 7, "type": "private"}, "from": PERSON, "text": "hi"}
    async with harness.run_polling_task():
        harness.server.inject({"business_message": message | {"business_connection_id": "c1"}})
        await harness.wait_for_count("handled")
    assert [summary.conversation for summary in await harness.state.list()] == ["7@c1", "7@c1"]


@pytest.mark.usefixtures("idle_clock")
async def test_handler_continues_after_operator_resolves_unknown_reply(harness):
    @harness.dispatcher.message()
    async def handler(message):
        first = await message.answer("First")
        await message.answer(f"After {first.message_id}")

    harness.server.fail(drop=True, posted=True)
    async with harness.run_polling_task(timeout=1, reconcile=False):
        harness.server.say(7, "hi")
        await harness.wait_for_count("dead_letter")
        (unknown,), (dead,) = [
            await harness.state.list(status=status) for status in ("unknown_after_send", "dead_letter")
        ]
        assert (await harness.state.inbound(dead.id)).attempts == 1
        await harness.state.resolve(unknown.id, sent=True, platform_id="2")
        await harness.state.retry(dead.id)
        await harness.wait_for_count("handled")
    assert harness.server.texts(7) == ["First", "After 2"]


async def test_lifecycle_hooks_run_and_sends_outside_handler_are_recorded(harness):
    @harness.dispatcher.startup()
    @harness.dispatcher.shutdown()
    async def send_hook_message(bot):
        await bot.send_message(1, "Hook")

    async with harness.run_polling_task():
        await harness.bot.send_message(1, "Scheduled")
    assert harness.server.texts(1) == ["Hook", "Scheduled", "Hook"]
    assert (await harness.state.counts())["sent"] == 1


async def test_unknown_option_is_rejected_by_name(harness):
    with pytest.raises(InvalidConfig, match="on_unknwn"):
        await run_polling(harness.dispatcher, harness.bot, harness.database, on_unknwn="resend")


def test_docs_list_every_durable_method():
    page = (ROOT / "docs/migration.md").read_text()
    assert [name for name in DURABLE_METHODS if f"`{name}`" not in page] == []


@pytest.mark.parametrize(("menu", "fails_first"), [("gone", True), ("gone", False), ("unchanged", False)])
async def test_rerun_repeats_branch_after_rejected_edit(harness, menu, fails_first):
    errors, menus = [RuntimeError("once")], {"gone": 99}

    @harness.dispatcher.message()
    async def handler(message, bot):
        if errors and fails_first:
            raise errors.pop()
        try:
            await bot.edit_message_text("Old", chat_id=7, message_id=menus[menu])
        except TelegramBadRequest:
            await message.answer("Menu")
        status = await (await message.answer("Working")).edit_text("Nearly")
        await status.delete()
        if errors:
            raise errors.pop()
        await message.answer("Done")

    async with harness.run_polling_task():
        menus["unchanged"] = (await harness.bot.send_message(7, "Old")).message_id
        harness.server.say(7, "hi")
        await harness.wait_for_count("handled")
    assert harness.server.texts(7) == ["Old", "Menu", "Done"]


async def test_rerun_sees_initial_fsm_state(harness):
    errors = [RuntimeError("once")]

    @harness.dispatcher.message()
    async def handler(message, state):
        initial_state = await state.get_state(), await state.get_data()
        await state.set_state("age")
        await state.update_data(name=message.text)
        if errors:
            raise errors.pop()
        await message.answer(str(initial_state))

    async with harness.run_polling_task():
        harness.server.say(7, "Ann")
        await harness.wait_for_count("handled")
    assert harness.server.texts(7) == ["(None, {})"]


async def test_payment_token_is_not_recorded_and_erase_removes_queries(harness):
    @harness.dispatcher.inline_query()
    async def handler(query, bot):
        with suppress(TelegramAPIError):  # The fake server does not support payments.
            await bot.send_invoice(7, "Tea", "A pot", "tea", "EUR", [], provider_token="1:LIVE:secret")

    async with harness.run_polling_task():
        harness.server.inject({"inline_query": {"id": "1", "from": PERSON, "query": "q", "offset": ""}})
        await harness.wait_for_count("handled")
    assert await harness.state.erase("aiogram:7") == 1
    assert await harness.state.counts() == {"erased": 1}


def test_every_posting_method_is_durable():
    method_types = [getattr(methods, name) for name in methods.__all__ if name.startswith(("Send", "Copy", "Forward"))]
    assert {method.__api_method__ for method in method_types if method.__returning__ is not bool} == DURABLE_METHODS


async def test_rollback_keeps_state_written_by_other_update(harness):
    written, contexts = asyncio.Event(), []

    @harness.dispatcher.message()
    async def handler(message, state):
        contexts.append(state)
        if message.text == "fail":
            await written.wait()
            raise RuntimeError
        await state.update_data(paid=True)
        written.set()

    async with harness.run_polling_task(dispatch="concurrent", handler_attempts=1):
        harness.server.say(7, "fail")
        await wait_until(lambda: contexts)
        harness.server.say(7, "pay")
        await harness.wait_for_count("dead_letter")
        assert await contexts[0].get_data() == {"paid": True}


class JsonStorage(MemoryStorage):
    """Stores data as aiogram's Redis storage does, apart from the key `day`."""

    async def set_data(self, key, data):
        encoded = json.dumps({name: value for name, value in data.items() if name != "day"})
        await super().set_data(key, data | json.loads(encoded))


@pytest.mark.parametrize("is_cleared", [False, True])
async def test_rerun_undoes_fsm_writes_that_were_not_rolled_back(harness, monkeypatch, is_cleared):
    async def skip_rollback(self):
        """As after a crash."""

    monkeypatch.setattr(RollbackFSMContext, "roll_back", skip_rollback)
    storage, key, runs = JsonStorage(), StorageKey(harness.bot.id, 7, 7), []
    harness.dispatcher = Dispatcher(storage=storage)
    initial_data = {"items": ["tea"], "note": None, "owner": "ann"}
    await storage.set_state(key, "order")
    await storage.set_data(key, initial_data | {"day": date(2027, 1, 1)})

    @harness.dispatcher.message()
    async def handler(message, state, raw_state):
        runs.append((raw_state, await state.get_data()))
        await state.set_state("amount")
        await state.update_data(items=("tea", "cake"), total=2, owner="bob")
        await (state.clear() if is_cleared else state.update_data({"total": 3}))
        await storage.update_data(key, {"owner": "another update"})
        assert len(runs) == 3

    async with harness.run_polling_task():
        harness.server.say(7, "42")
        await harness.wait_for_count("handled")
    expected_data = initial_data | {"owner": "another update"} | ({} if is_cleared else {"day": date(2027, 1, 1)})
    assert runs[1] == ("order", expected_data)
    assert (runs[2][0], runs[2][1]["items"]) == ("order", ["tea"])
