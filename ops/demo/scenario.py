"""The demo's conversation, its three processes, and the checks of the snapshot after each."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from ...adapters.qa import PostedMessage, QAPlatform
from ...domain.errors import SendledgerError
from ...domain.search_filters import ListedStatus
from ...messages import Messages
from ...messages.admin.timeline import Step
from ...messages.config import DEFAULT_PATH, load_config

type CrashPoint = Literal["before_send", "before_receipt", "none"]

CHANNEL = "demo"
USER = "ann"
TEXT_LIMIT = 50
"""Small, so that each paragraph of the answer is a post of its own."""

QUESTION = "What is new in 2.4.0?"
ANSWER = (
    "1/3: Search now finds archived orders.",
    "2/3: Exports keep their column order.",
    "3/3: Sign-in links last for one hour.",
)
INTERRUPTED_PART = ANSWER[1]

TIMEOUT_SECONDS = 60

_CONFIG_TEMPLATE = """\
database = "sqlite:///ledger.db"

[channels.{channel}]
type = "qa"
path = {chat}
text_limit = {limit}
# A post that is not found is sent again after timeout + settle seconds.
timeout = 1
settle = 0.1
"""


class DemoSnapshot(NamedTuple):
    """The chat and the ledger after a process has exited."""

    exit_status: int
    is_update_acknowledged: bool
    chat: list[PostedMessage]
    counts: dict[ListedStatus, int]
    answer_text: str
    """The answer as the ledger has it. The remaining fields describe that message too."""
    history: list[Step]
    receipt_count: int


class DemoRunner:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = directory / DEFAULT_PATH
        chat_path = directory / "chat.jsonl"
        chat = json.dumps(str(chat_path), ensure_ascii=False)
        self.config.write_text(_CONFIG_TEMPLATE.format(channel=CHANNEL, chat=chat, limit=TEXT_LIMIT), encoding="utf-8")
        self._log_path = directory / "processes.log"
        self._platform = QAPlatform(chat_path)
        self._update = self._platform.say(USER, QUESTION)

    async def run_bot(self, crash_point: CrashPoint) -> DemoSnapshot:
        exit_status = self._run_process(crash_point)
        state = Messages(load_config(self.config).database).state
        if not (replies := await state.list(direction="outbound")):
            raise SendledgerError(f"the demo process recorded no answer: see {self._log_path}")
        answer = await state.get(replies[0].id)
        return DemoSnapshot(
            exit_status,
            self._platform.is_confirmed(self._update),
            self._platform.shown(),
            await state.counts(),
            answer.intent.body.text,
            (await state.timeline(replies[0].id)).steps,
            len(answer.parts),
        )

    def _run_process(self, crash_point: CrashPoint) -> int:
        command = [sys.executable, "-m", f"{__package__}.bot", crash_point]
        with self._log_path.open("ab") as stderr:
            try:
                status = subprocess.run(command, cwd=self.directory, stderr=stderr, timeout=TIMEOUT_SECONDS).returncode
            except subprocess.TimeoutExpired:
                raise SendledgerError(f"the demo process timed out: see {self._log_path}") from None
        if status > 0:
            raise SendledgerError(f"the demo process failed: see {self._log_path}")
        return status


def evaluate_checks(first: DemoSnapshot, second: DemoSnapshot, final: DemoSnapshot) -> dict[str, bool]:
    has_unsent_answer = first.answer_text == "\n\n".join(ANSWER) and not first.chat
    texts = tuple(post.text for post in final.chat)
    return {
        "processes 1 and 2 died of SIGKILL": first.exit_status == second.exit_status == -signal.SIGKILL,
        "at the first kill, the update was already acknowledged": first.is_update_acknowledged,
        "the ledger then had the answer, and the chat did not": has_unsent_answer,
        "at the second kill, the chat had a post without a receipt": len(second.chat) == second.receipt_count + 1,
        "that post was found, not sent again": "found" in [entry.type for entry in final.history],
        f"the chat shows the answer's {len(ANSWER)} parts, each once and in order": texts == ANSWER,
        "nothing is left to do": final.exit_status == 0 and final.counts == {"handled": 1, "sent": 1},
    }
