import asyncio

from sendledger import Messages


def create_echo_bot(database_url, channels=None, **options):
    messages = Messages(database_url, channels, **{"webhooks": "127.0.0.1:0"} | options)

    @messages.on_command("help", description="Show the help")
    @messages.on_message
    async def echo(inbound):
        await inbound.reply(f"{inbound.channel}: {inbound.text}")

    return messages


async def start_task(coroutine):
    """Return the task of a channel change, once that has been submitted."""
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task
