"""Business chats, direct message topics, ephemeral sends, reactions and commands, against the fake server."""

import pytest

from sendledger import File
from sendledger.adapters import Command, PlatformError

GROUP = -1005


@pytest.mark.parametrize("posted", [True, False])
async def test_interrupted_send_to_direct_topic_appears_once(server, messages, posted):
    server.configure(GROUP, is_direct_messages=True)
    await messages.send(f"tg:{GROUP}/direct:7", "Earlier")
    server.fail(502, body="Bad Gateway", posted=posted)
    assert (await messages.send(f"tg:{GROUP}/direct:7", "Hello")).status == "sent"
    assert server.texts(GROUP) == ["Earlier", "Hello"]
    assert {fields["direct_messages_topic_id"] for fields in server.calls("sendMessage")} == {7}


async def test_business_message_is_changed_only_through_its_connection(server, messages):
    result = await messages.send("tg:7@c1", "First")
    await messages.edit(result.id, "Second")
    await messages.delete(result.id)
    assert (await messages.add_reaction("tg:7@c1", "👍", platform_id="1")).status == "suppressed"
    assert [(request.method, request.fields["business_connection_id"]) for request in server.requests] == [
        (method, "c1") for method in ("sendMessage", "editMessageText", "deleteBusinessMessages")
    ]


async def test_business_message_id_does_not_bound_a_search(server, messages):
    await messages.send("tg:7", "Earlier")
    server.fail(200, body='{"ok": true, "result": {"message_id": 900, "chat": {"id": 7}}}')
    await messages.send("tg:7@c1", "For the business")
    server.fail(502, body="Bad Gateway", posted=True)
    assert (await messages.send("tg:7", "Hello")).status == "sent"
    assert server.texts(7) == ["Earlier", "Hello"]


async def test_ephemeral_attachments_are_not_grouped(server, messages):
    photos = [File(b"\x89PNG", "a.png")] * 2
    assert (await messages.send(f"tg:{GROUP}", "Look", attachments=photos, visible_to="7")).status == "sent"
    assert (server.messages(GROUP), len(server.chats.get(GROUP).ephemeral_messages)) == ([], 2)


async def test_ephemeral_message_is_not_sent_to_server_that_would_publish_it(server, messages):
    server.remove_methods("deleteEphemeralMessage")
    assert (await messages.send(f"tg:{GROUP}", "Private", visible_to="7")).status == "failed"
    assert not server.calls("sendMessage")


async def test_ephemeral_reply_to_click_names_its_query(server, create_messages):
    messages = create_messages()

    async def reply(inbound):
        await inbound.reply("Private", ephemeral=True)
        await inbound.reply("Public")

    async with messages:
        result = await messages.send(f"tg:{GROUP}", "Choose", buttons=["Yes"])
        update = server.press(GROUP, int(result.receipt.primary_id), "Yes", user=7)
        async with messages.receive_context("tg", update) as context:
            await context.dispatch(reply)
    restriction = {"receiver_user_id": 7, "callback_query_id": update["callback_query"]["id"]}
    assert server.calls("sendMessage")[1]["ephemeral_message_parameters"] == restriction
    assert server.texts(GROUP) == ["Choose", "Public"]


async def test_removal_leaves_the_other_reaction(server, messages):
    result = await messages.send("tg:5", "Hello")
    await messages.add_reaction(result, "👀")
    await messages.add_reaction(result, "❤\ufe0f")
    await messages.remove_reaction(result, "👀")
    assert (await messages.add_reaction(result, "✅")).status == "failed"
    await messages.remove_reaction(result, "✅")
    assert server.chats.get(5).reactions == {1: ["❤"]}


async def test_registration_keeps_other_commands_and_reports_invalid_names(server, messages):
    server.chats.commands = [
        {"command": "help", "description": "Help"},
        {"command": "pin", "description": "Old", "is_ephemeral": True},
    ]
    with pytest.raises(PlatformError, match="roll-back"):
        await messages.channels["tg"].receiver.register_commands([Command("roll-back", "Undo"), Command("pin", "New")])
    assert server.chats.commands == [
        {"command": "help", "description": "Help"},
        {"command": "pin", "description": "New", "is_ephemeral": True},
    ]
