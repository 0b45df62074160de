"""The adapter and tokenizer of the live-message scenarios."""

import asyncio
import re
from collections import defaultdict
from time import perf_counter
from typing import Any

from sendledger.adapters import Adapter, Call, Capabilities, ReceiptPart


class EditableAdapter(Adapter):
    """Stores each chat's texts and the times of its previews."""

    type = "editable"
    capabilities = Capabilities(text_limit=4096, edit=True, delete=True, reconcile=True)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.chats: dict[str, list[str]] = defaultdict(list)
        self.previewed_at: dict[str, list[float]] = defaultdict(list)
        self._edited = asyncio.Event()

    async def send(self, call: Call) -> ReceiptPart:
        chat = self.chats[call.target.id]
        chat.append("")
        await self.edit(call, part := ReceiptPart(str(len(chat) - 1)))
        return part

    async def edit(self, call: Call, subject: ReceiptPart) -> None:
        self.chats[call.target.id][int(subject.platform_id)] = call.unit.text
        self._edited.set()
        if call.is_preview:
            self.previewed_at[call.target.id].append(perf_counter())

    async def wait_for_text(self, chat: str, suffix: str) -> None:
        while not " ".join(self.chats[chat][-1:]).rstrip().endswith(suffix[-20:]):
            self._edited.clear()
            await self._edited.wait()

    def require_shown(self, answer: str, chats: int) -> None:
        complete_count = sum(" ".join(texts).split() == answer.split() for texts in self.chats.values())
        if complete_count != chats:
            raise RuntimeError(f"{chats:,} chats should show the answer exactly once, and {complete_count:,} do")


def split_tokens(text: str) -> list[str]:
    return re.findall(r"\s*\S+", text)
