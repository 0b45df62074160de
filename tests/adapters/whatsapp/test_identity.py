"""One identity for a person across their phone number and their business-scoped user id."""

import pytest

from tests.adapters.whatsapp.fake_server import PHONE, build_message_webhook, sign_notification
from tests.support.wait import wait_until

USER_ID, OTHER_PHONE = "US.77", "15550002222"


def build_text_webhook(id, phone, user_id, text="hi"):
    sender = {"from": phone or "", "from_user_id": user_id or ""}
    return sign_notification(messages=[{"id": id, "timestamp": "4000000000", "text": {"body": text}, **sender}])


@pytest.mark.parametrize(
    ("senders", "expected_ids"),
    [
        ([(PHONE, USER_ID), (None, USER_ID), (PHONE, USER_ID)], [PHONE] * 3),
        ([(None, USER_ID), (PHONE, USER_ID), (None, USER_ID)], [USER_ID] * 3),
        ([(PHONE, None), (None, USER_ID), (PHONE, USER_ID), (None, USER_ID)], [PHONE, USER_ID, PHONE, PHONE]),
        ([(None, USER_ID), (PHONE, USER_ID), (PHONE, "US.88")], [USER_ID, USER_ID, PHONE]),
        ([(PHONE, USER_ID), (OTHER_PHONE, USER_ID)], [PHONE, OTHER_PHONE]),
        ([(PHONE, USER_ID), (PHONE, "US.88"), (PHONE, "US.88"), (None, USER_ID)], [PHONE, "US.88", "US.88", PHONE]),
    ],
    ids=[
        "number hidden",
        "number revealed",
        "existing session",
        "number reassigned",
        "number changed",
        "number in use",
    ],
)
async def test_person_keeps_sender_id_and_session_across_restarts(harness, sqlite_url, senders, expected_ids):
    for index, sender in enumerate(senders):
        async with harness.engine(sqlite_url) as messages:
            await harness.push(build_text_webhook(f"wamid.in{index}", *sender))
            rows = sorted(await messages.state.list(direction="inbound"), key=lambda row: row.position)
    assert [(row.sender, row.session) for row in rows] == [(id, f"bot:{id}") for id in expected_ids]


async def test_redelivery_is_deduplicated_after_identity_changes(harness, sqlite_url):
    hidden = build_text_webhook("wamid.b", None, USER_ID)
    async with harness.engine(sqlite_url) as messages:
        for request in build_text_webhook("wamid.a", PHONE, None), hidden, build_message_webhook("wamid.c"), hidden:
            await harness.push(request)
        assert len(await messages.state.list(direction="inbound")) == 3


async def test_allow_list_and_question_by_phone_number_match_person_known_by_user_id(harness, sqlite_url):
    answers = []

    async def ask_manager(inbound):
        answers.append(await inbound.ask("Refund?", to=f"bot:+{PHONE}", person=PHONE))

    allowed_ids = [PHONE, OTHER_PHONE]
    async with harness.engine(sqlite_url, ask_manager, allow_users=allowed_ids, allow_chats=allowed_ids):
        await harness.push(build_text_webhook("wamid.a", None, USER_ID))
        await harness.push(build_text_webhook("wamid.b", OTHER_PHONE, "US.99"))
        await wait_until(lambda: harness.server.posted)
        await harness.push(build_text_webhook("wamid.c", PHONE, USER_ID, "yes"))
        [approval] = await wait_until(lambda: answers)
    assert (approval, approval.sender.id) == (True, USER_ID)


async def test_erasure_removes_link_to_phone_number(harness, sqlite_url):
    async with harness.engine(sqlite_url) as messages:
        await harness.push(build_text_webhook("wamid.a", PHONE, USER_ID))
        await messages.state.erase(f"bot:{PHONE}", by="test")
        await harness.push(build_text_webhook("wamid.b", None, USER_ID))
        assert [row.sender for row in await messages.state.list(direction="inbound") if row.sender] == [USER_ID]
