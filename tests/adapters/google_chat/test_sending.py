import pytest

from sendledger import File, InvalidConfig, escape, mention
from sendledger.adapters.google_chat import GoogleChat
from tests.adapters.google_chat.fake_server import BOT, SPACE
from tests.support.issuer import Issuer

TO = f"bot:{SPACE}"


@pytest.mark.parametrize(("deleted", "ids"), [(False, (f"{SPACE}/messages/1",)), (True, ())])
async def test_message_id_conflict_counts_as_sent(bot, server, deleted, ids):
    class ExpiredRequestIds(dict):
        def __contains__(self, request_id):
            if deleted:
                server.messages.clear()
            return False

    server.responses = ExpiredRequestIds()
    server.fail(503, posted=True)
    result = await (await bot()).send(TO, "Once")
    assert (result.status, result.receipt.platform_ids) == ("sent", ids)
    assert (server.calls("post")[-1].status, len(server.aliases)) == (409, 1)


async def test_rate_limit_and_revoked_token_are_retried_and_unknown_space_fails(bot, server):
    messages = await bot()
    assert (await messages.send("bot:spaces/gone", "One")).failure.kind == "not_found"
    server.tokens.clear()
    server.fail(429)
    assert (await messages.send(TO, "Two")).status == "sent"
    assert [request.status for request in server.calls("post")] == [404, 429, 401, 200]


async def test_file_is_link_and_edit_removes_buttons(bot, server):
    messages = await bot(public_url="https://bot.invalid")
    await messages.send(TO, attachments=[File(b"%PDF", "report.pdf")])
    await messages.edit(await messages.send(TO, "Go?", buttons=["Yes"]), "Gone")
    file, question = server.messages.values()
    assert file["text"].startswith("[report.pdf](https://bot.invalid/media/bot/")
    assert (question["text"], question["cardsV2"]) == ("Gone", [])


@pytest.mark.parametrize(
    ("old_text", "field"), [("Old", "cards"), ("Old", "cardsV2"), ("Old", "accessoryWidgets"), ("", "cardsV2")]
)
async def test_edit_removes_native_content(bot, server, old_text, field):
    messages = await bot(rate_limit=False)
    await messages.edit(await messages.send(TO, old_text, native={field: [{}]}), "New")
    assert [(message["text"], message[field]) for message in server.messages.values()] == [("New", [])]


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [({"private_key": "no key"}, "PEM"), ({"audience": ""}, "audience"), ({"add_on_project": 42}, "audience")],
)
def test_invalid_setting_is_named(settings, expected_text):
    with pytest.raises(InvalidConfig, match=expected_text):
        GoogleChat(BOT, **{"private_key": Issuer("other").private_pem} | settings)


@pytest.mark.parametrize(
    ("scenario", "expected_status"),
    [("missing", "sent"), ("tombstone", "sent"), ("exists", "failed"), ("removed", "failed")],
)
async def test_403_on_delete_is_success_only_for_missing_message(bot, server, scenario, expected_status):
    messages = await bot()
    sent = await messages.send(TO, "Once")
    server.fail(403, {"error": {"status": "PERMISSION_DENIED"}}, on="delete")
    server.is_member = scenario != "removed"
    if scenario == "missing":
        server.messages.clear()
    elif scenario == "tombstone":
        server.messages[sent.receipt.platform_ids[0]]["deleteTime"] = "2026-03-01T10:00:00Z"
    assert (await messages.delete(sent)).status == expected_status


async def test_mention_of_one_user_notifies_unless_escaped(bot, server):
    messages, tag = await bot(), '<chat-user data-user="users/7"></chat-user>'
    for text in mention("users/7", "Ada"), "<users/7>", "<https://a.invalid|docs>", escape("<users/7>"), "<users/all>":
        await messages.send(TO, text)
    texts = [message["text"] for message in server.messages.values()]
    assert texts[:3] == [tag, tag, "[docs](https://a.invalid)"]
    assert not any("<users" in text or "<chat-user" in text for text in texts[3:])
