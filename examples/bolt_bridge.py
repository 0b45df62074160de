"""A Slack Bolt bot that keeps its server and listeners, and sends its answers through the ledger."""

import os
from typing import Any

from aiohttp import web
from slack_bolt.async_app import AsyncApp

from sendledger import Messages, Payload, Turn, escape
from sendledger.adapters.slack import Slack

TOKEN, SECRET = os.environ["SLACK_BOT_TOKEN"], os.environ["SLACK_SIGNING_SECRET"]
API_URL = os.environ.get("SLACK_API_URL", "https://slack.com/api")

app = AsyncApp(token=TOKEN, signing_secret=SECRET)
app.client.base_url = f"{API_URL}/"
messages = Messages(channels={"slack": Slack(TOKEN, API_URL, signing_secret=SECRET)})


async def handle_turn(turn: Turn) -> None:
    await turn.reply("Thinking", final=False)
    await turn.reply(f"You said: {escape(turn.inbound.text)}")


async def post_message(payload: Payload) -> str:
    """The bot's existing send function. It gets the replies that do not go through the ledger."""
    target = payload.inbound.target
    posted = await app.client.chat_postMessage(channel=target.id, thread_ts=target.thread, text=payload.text)
    return str(posted["ts"])


bridge = messages.bridge("slack", handle_turn, deliver=post_message, durable=True)


@app.event("message")
async def on_message(body: dict[str, Any]) -> None:
    await bridge.run_inbound(body)


if __name__ == "__main__":
    server = app.web_app()
    server.cleanup_ctx.append(messages.lifespan)
    web.run_app(server, host="127.0.0.1", port=int(os.environ.get("PORT", 3000)))
