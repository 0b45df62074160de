"""A Telegram bot sends and replies while it is killed and gets 502s. Each fault is counted at the fake server."""

import asyncio
import logging
import random
import re
import signal
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from sendledger import Messages
from sendledger.adapters.support.previews import PLACEHOLDER
from sendledger.adapters.telegram import Telegram
from tests.support.processes import KILLED, Worker
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until

from .scenario import Metrics

LATENCY_SECONDS = 0.02
TIMEOUT_SECONDS = 900
FIRST_MESSAGE_ID = 500_000
TOPICS = (7, 9)
MULTI_PART_INTERVAL = 23
MULTI_PART_COUNT = 3
GREETING = "/start"
"""Each chat's first update, which gets no reply. Absence cannot be proved until the ledger knows an id of the chat."""
OTHER_PROGRAM_RATE = 0.2
"""The second program's posts for each of the bot's."""

OTHER_PROGRAM_CALLS = (
    ("sendMessage", {"text": "other program"}),
    ("sendMessage", {"text": "other program", "reply_markup": {"inline_keyboard": [[{"text": "a", "url": "tg://a"}]]}}),
    ("sendLocation", {"latitude": 1, "longitude": 2, "live_period": 3600}),
    ("sendPoll", {"question": "other program", "options": ["a", "b"]}),
    ("sendDice", {}),
)
_PART_HEADER = re.compile(r"((?:send|reply) \d+) part (\d)")


class Conversation(NamedTuple):
    chat: int
    topic: int | None = None

    @property
    def address(self) -> str:
        return f"tg:{self.chat}/{self.topic}" if self.topic else f"tg:{self.chat}"

    @property
    def topic_fields(self) -> dict[str, Any]:
        return {"message_thread_id": self.topic, "is_topic_message": True} if self.topic else {}


class Part(NamedTuple):
    label: str
    """Identifies the message, as in `send 12` or `reply 12`."""
    index: int


@dataclass(frozen=True)
class Workload:
    count: int
    """The number of sends, and also of replies."""
    kill_count: int
    private_chat_count: int = 60
    supergroup_count: int = 20
    error_rate: float = 0.02
    has_other_program: bool = False
    seed: int = 0
    channel_options: dict[str, Any] = field(default_factory=dict)

    def list_conversations(self) -> list[Conversation]:
        private_chats = [Conversation(index + 1) for index in range(self.private_chat_count)]
        topics = [Conversation(-1001000 - index, topic) for index in range(self.supergroup_count) for topic in TOPICS]
        return private_chats + topics

    def get_conversation(self, number: int) -> Conversation:
        conversations = self.list_conversations()
        return conversations[number % len(conversations)]

    def get_batch(self, run_index: int) -> range:
        """Return the numbers of the messages that begin in one run of the bot. The last run is not killed."""
        run_count = self.kill_count + 1
        return range(self.count * run_index // run_count, self.count * (run_index + 1) // run_count)


class Outcome(NamedTuple):
    faults: dict[str, list[str]]
    """For each kind of fault, the labels of the messages that have it."""
    statistics: Metrics
    message_ids: dict[str, str]
    """Each message's id in the ledger, by its label."""

    def compute_metrics(self) -> Metrics:
        return {kind: len(labels) for kind, labels in self.faults.items()} | self.statistics


def measure_workload(count: int, directory: Path, *, has_other_program: bool = False) -> Metrics:
    workload = Workload(count, kill_count=count // 100, has_other_program=has_other_program)
    return asyncio.run(run_workload(workload, f"sqlite:///{directory / 'ledger.db'}", directory)).compute_metrics()


async def run_workload(workload: Workload, database_url: str, directory: Path) -> Outcome:
    started_at = monotonic()
    async with TelegramServer(latency=LATENCY_SECONDS) as server:
        driver = _Driver(workload, server)
        for run_index in range(workload.kill_count + 1):
            bot = Worker(_run_bot, workload, run_index, database_url, server.url, directory / "bot.log")
            await driver.run_batch(bot, run_index)
        return await driver.evaluate(Messages(database_url), monotonic() - started_at)


def count_parts(number: int) -> int:
    return 1 if number % MULTI_PART_INTERVAL else MULTI_PART_COUNT


def create_text(kind: str, number: int) -> str:
    """Two paragraphs of a multi-part text exceed Telegram's limit, so each is one post."""
    padding = " text" * 600 if count_parts(number) > 1 else ""
    return "\n\n".join(f"{kind} {number} part {index}{padding}" for index in range(count_parts(number)))


def parse_part(text: str) -> Part | None:
    header = _PART_HEADER.search(text)
    return header and Part(header[1], int(header[2]))


async def _run_bot(workload: Workload, run_index: int, database_url: str, api_url: str, log_path: Path) -> None:
    logging.basicConfig(filename=log_path, format="%(asctime)s %(process)d %(message)s")
    messages = Messages(database_url, {"tg": Telegram(TOKEN, api_url, **workload.channel_options)})

    @messages.on_message
    async def answer(inbound):
        if inbound.text.isdecimal():
            await inbound.reply(create_text("reply", int(inbound.text)))

    async def send_in_order(first_number: int) -> None:
        """Start from the first message in every run. The keys make that safe."""
        for number in range(first_number, workload.get_batch(run_index).stop, conversation_count):
            await messages.send(workload.get_conversation(number).address, create_text("send", number), key=str(number))

    async def has_handled_updates(update_count: int) -> bool:
        await asyncio.sleep(0.1)
        counts = await messages.state.counts()
        return counts.get("handled", 0) + counts.get("dead_letter", 0) >= update_count

    conversation_count = len(workload.list_conversations())
    async with messages:
        await wait_until(lambda: has_handled_updates(conversation_count), TIMEOUT_SECONDS)
        await asyncio.gather(*map(send_in_order, range(conversation_count)))
        await wait_until(lambda: has_handled_updates(conversation_count + workload.count), TIMEOUT_SECONDS)
        await messages.until_idle()


class _Driver:
    """Acts as the users and the second program, kills the bot, and compares the chats with the ledger."""

    def __init__(self, workload: Workload, server: TelegramServer) -> None:
        self._workload, self._server = workload, server
        self._random = random.Random(workload.seed)
        self._post_counts: Counter[Part] = Counter()
        self._placeholder_count = 0
        self._other_messages: dict[tuple[int, int], dict[str, Any]] = {}
        self._bot: Worker | None = None
        self._posts_until_kill = 0
        for conversation in workload.list_conversations():
            server.configure_ids(conversation.chat, next_id=FIRST_MESSAGE_ID)
        for conversation in workload.list_conversations():
            server.say(conversation.chat, GREETING, **conversation.topic_fields)
        server.fail_randomly(workload.error_rate, seed=workload.seed)
        server.chats.on_post = self._handle_post

    async def run_batch(self, bot: Worker, run_index: int) -> None:
        workload, batch = self._workload, self._workload.get_batch(run_index)
        for number in batch:
            conversation = workload.get_conversation(number)
            self._server.say(conversation.chat, str(number), **conversation.topic_fields)
        is_killed = run_index < workload.kill_count
        # A batch has a send and a reply for each number, so this is between a half and three quarters of its posts.
        self._posts_until_kill = self._random.randint(len(batch), len(batch) * 3 // 2) if is_killed else 0
        with bot as self._bot:
            exit_code = await bot.wait_for_exit(TIMEOUT_SECONDS)
        if exit_code != (expected_code := KILLED if is_killed else 0):
            raise RuntimeError(f"run {run_index} of the bot exited with code {exit_code}, expected {expected_code}")

    def _handle_post(self, message: dict[str, Any]) -> None:
        """Runs before the response is written, so every kill leaves at least one post without a receipt."""
        if (part := parse_part(message.get("text", ""))) is None:
            self._placeholder_count += message.get("text", "").startswith(PLACEHOLDER)
            return
        self._post_counts[part] += 1
        self._posts_until_kill -= 1
        if self._posts_until_kill == 0:
            self._bot.signal(signal.SIGKILL)
        if self._workload.has_other_program and self._random.random() < OTHER_PROGRAM_RATE:
            asyncio.get_running_loop().call_soon(self._post_as_other_program)

    def _post_as_other_program(self) -> None:
        chat, topic = self._random.choice(self._workload.list_conversations())
        method, fields = self._random.choice(OTHER_PROGRAM_CALLS)
        message = self._server.call_as_other_program(method, chat_id=chat, message_thread_id=topic, **fields)
        self._other_messages[chat, message["message_id"]] = message

    async def evaluate(self, messages: Messages, seconds: float) -> Outcome:
        workload, server = self._workload, self._server
        states = [
            await messages.state.get(row.id) for row in await messages.state.list(direction="outbound", limit=10**6)
        ]
        state_by_label = {part.label: state for state in states if (part := parse_part(state.intent.body.text))}
        accepted_order = {label: index for index, label in enumerate(state_by_label)}
        held_labels = [label for label, state in state_by_label.items() if state.status == "unknown_after_send"]
        shown, leftovers = self._read_chats()
        lost_labels, wrong_receipt_labels = [], []
        for kind in ("send", "reply"):
            for number in range(workload.count):
                label, parts = f"{kind} {number}", shown[workload.get_conversation(number)]
                shown_ids = [str(message_id) for message_id, part in parts.items() if part.label == label]
                if len(shown_ids) < count_parts(number) and label not in held_labels:
                    lost_labels.append(label)
                receipts = state_by_label[label].parts if label in state_by_label else ()
                if [receipt.platform_id for receipt in receipts] != shown_ids[: len(receipts)]:
                    wrong_receipt_labels.append(label)
        faults = {
            "lost": lost_labels,
            "duplicated": [part.label for part, post_count in self._post_counts.items() if post_count > 1],
            "out of order": [
                later.label
                for parts in shown.values()
                for earlier, later in pairwise(parts.values())
                if (accepted_order[earlier.label], earlier.index) > (accepted_order[later.label], later.index)
            ],
            "wrong receipts": wrong_receipt_labels,
            "held": held_labels,
            "placeholders left": [leftover for leftover in leftovers if leftover.startswith(PLACEHOLDER)],
            "unexpected posts": [leftover for leftover in leftovers if not leftover.startswith(PLACEHOLDER)],
        }
        if workload.has_other_program:
            faults["others changed"] = [
                f"message {message_id} in chat {chat}"
                for (chat, message_id), message in self._other_messages.items()
                if server.chats.get(chat).messages.get(message_id) != message
            ]
        statistics = {
            "502s": sum(request.status == 502 for request in server.requests),
            "probes": len(server.calls("editMessageLiveLocation")),
            "placeholders": self._placeholder_count,
            "seconds": seconds,
        }
        return Outcome(faults, statistics, {label: state.id for label, state in state_by_label.items()})

    def _read_chats(self) -> tuple[dict[Conversation, dict[int, Part]], list[str]]:
        """Return each conversation's parts by message id, and a description of each other message of the bot."""
        shown: dict[Conversation, dict[int, Part]] = {each: {} for each in self._workload.list_conversations()}
        leftovers = []
        for chat in {conversation.chat for conversation in shown}:
            for message in self._server.messages(chat):
                if part := parse_part(message.get("text", "")):
                    shown[Conversation(chat, message.get("message_thread_id"))][message["message_id"]] = part
                elif (chat, message["message_id"]) not in self._other_messages:
                    leftovers.append(f"{message.get('text')} (message {message['message_id']} in chat {chat})")
        return shown, leftovers
