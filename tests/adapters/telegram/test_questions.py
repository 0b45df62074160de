"""A handler's questions on Telegram, against the fake server."""

from sendledger import Messages
from sendledger.adapters.telegram import Telegram
from tests.support.telegram_server import TelegramServer
from tests.support.wait import wait_until

CUSTOMER, MANAGER = 5, 6


def get_buttons(message):
    return [button for row in message.get("reply_markup", {}).get("inline_keyboard", []) for button in row]


async def wait_for_buttons(server, chat):
    return await wait_until(lambda: next(filter(get_buttons, server.messages(chat)), None))


async def wait_until_buttons_removed(server, chat):
    await wait_until(lambda: not any(map(get_buttons, server.messages(chat))))


async def test_a_dialogue_across_two_chats_and_a_stopped_one(database_url):
    async with TelegramServer() as server:
        messages = Messages(database_url, {"tg": Telegram(server.token, server.url, rate_limit=False, grace=0)})

        @messages.on_message
        async def handle_message(inbound):
            remedy = await inbound.ask_choice("Which?", ["Refund", "Replacement"])
            approval = await inbound.ask(f"{remedy}?", to=f"tg:{MANAGER}")
            await inbound.reply(f"{approval} from {approval.sender.id}")

        @messages.on_command("stop", bypass_queue=True)
        async def handle_stop(inbound):
            await inbound.reply(f"Stopped {await inbound.cancel_running()}")

        async with messages:
            server.say(CUSTOMER, "It arrived broken")
            await wait_for_buttons(server, CUSTOMER)
            server.say(CUSTOMER, "refund")
            question = await wait_for_buttons(server, MANAGER)
            server.press(MANAGER, question["message_id"], get_buttons(question)[0]["callback_data"])
            await wait_until(lambda: len(server.texts(CUSTOMER)) == 2)
            await wait_until_buttons_removed(server, MANAGER)
            await wait_until_buttons_removed(server, CUSTOMER)

            server.say(CUSTOMER, "Another one")
            await wait_for_buttons(server, CUSTOMER)
            server.say(CUSTOMER, "/stop")
            await wait_until(lambda: len(server.texts(CUSTOMER)) == 4)
            await wait_until_buttons_removed(server, CUSTOMER)

        assert server.texts(CUSTOMER) == ["Which?", f"True from {MANAGER}", "Which?", "Stopped 1"]
        assert server.texts(MANAGER) == ["Refund?"]
