"""`erase` and `export` with `sender`, on Telegram's own payloads."""

from sendledger import Messages

ANN = {"id": 5550001234, "is_bot": False, "first_name": "Annabelle", "last_name": "Quillfeather"}
BOB = {"id": 7770001111, "is_bot": False, "first_name": "Bob"}
GROUP = {"id": -1001234567890, "type": "supergroup", "title": "Team"}
SENDER = f"tg:{ANN['id']}"


def build_message(id, sender, text, chat=GROUP, **fields):
    return {"message_id": id, "date": 1800000000, "chat": chat, "from": sender, "text": text, **fields}


async def test_quotes_and_forwards_are_erased_and_never_exported(create_messages, tmp_path):
    question, original = build_message(1, BOB, "Who is off today?"), build_message(2, ANN, "I have shingles")
    hidden_origin = {"type": "hidden_user", "date": 1800000000, "sender_user_name": "Annabelle Quillfeather"}
    payloads = [
        question,
        original | {"reply_to_message": question},
        build_message(3, BOB, "Get well", reply_to_message=original),
        build_message(4, BOB, original["text"], {"id": BOB["id"], "type": "private"}, forward_origin=hidden_origin),
        build_message(5, ANN, "More about shingles", {"id": ANN["id"], "type": "private"}),
    ]
    async with create_messages() as messages:
        for update_id, payload in enumerate(payloads):
            await messages.receive("tg", {"update_id": update_id, "message": payload})
    state = Messages(f"sqlite:///{tmp_path}/bot.db").state
    exported = "".join([chunk async for chunk in state.export(sender=SENDER)])
    assert (len(exported.splitlines()), "Quillfeather" in exported, "Bob" in exported) == (2, True, False)
    assert len(await state.list(text="shingles")) == 3
    assert await state.erase(sender=SENDER) == 4
    assert len(await state.list(text="today")) == 1
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("bot.db*") if path.is_file())
    assert [word for word in ("shingles", "Quillfeather", str(ANN["id"])) if word.encode() in stored] == []


async def test_erasing_a_topics_creator_keeps_other_peoples_messages(create_messages, tmp_path):
    in_topic = {"message_thread_id": 1, "is_topic_message": True}
    creation = build_message(1, ANN, None, forum_topic_created={"name": "Lunch", "icon_color": 1}, **in_topic)
    message = build_message(2, BOB, "Pizza today", reply_to_message=creation, **in_topic)
    click = {"id": "9", "from": BOB, "chat_instance": "1", "data": "yes", "message": message}
    async with create_messages() as messages:
        for update_id, update in enumerate([{"message": creation}, {"message": message}, {"callback_query": click}]):
            await messages.receive("tg", {"update_id": update_id, **update})
    state = Messages(f"sqlite:///{tmp_path}/bot.db").state
    assert await state.erase(sender=SENDER) == 1
    [summary] = await state.list(text="pizza")
    raw = (await state.inbound(summary.id)).envelope.incoming.raw
    assert raw["message"]["reply_to_message"]["forum_topic_created"]["name"] == "Lunch"
    assert not any(b"Quillfeather" in path.read_bytes() for path in tmp_path.glob("bot.db*") if path.is_file())
