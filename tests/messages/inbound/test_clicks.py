"""A button handler's edits and toasts, and the registration of commands."""

import asyncio

import pytest

from sendledger import InvalidConfig, InvalidMessage
from sendledger.testkit import crash_test
from tests.messages.inbound.bots import hang, ignore
from tests.support.engines import create_rejection


def handle_with(handler):
    return lambda messages: messages.on_action(handler)


def press_button(sandbox, **options):
    sandbox.run(lambda messages: messages.send("qa:#room", "Deploy *now*?", buttons=["Yes"], key="offer", **options))
    sandbox.platform.press(sandbox.platform.shown()[0], "Yes", sender="ada")


def click(sandbox, **options):
    press_button(sandbox, **options)
    sandbox.settle()


def list_posts(sandbox):
    return [(post.text, post.visible_to, bool(post.buttons)) for post in sandbox.platform.shown()]


def list_calls(sandbox, *methods):
    return [method for method, _ in sandbox.platform.calls if method in methods]


def test_rerun_repeats_no_edit_until_one_differs(sandbox):
    async def handle(inbound):
        await inbound.edit_message("Deploying", buttons=["Cancel"])
        await inbound.edit_message("Failed" if inbound.attempt == 1 else "Deployed")
        assert inbound.attempt == 3

    sandbox.start(handle_with(handle))
    click(sandbox)
    assert list_posts(sandbox) == [("Deployed", None, False)]
    assert len(list_calls(sandbox, "edit")) == 3
    transcript = sandbox.run(lambda messages: messages.state.transcript("qa:#room"))
    assert [message.body.text for message in transcript] == ["Deployed"]


def test_edit_without_text_removes_the_buttons_after_any_crash():
    async def handle(inbound):
        await inbound.edit_message()

    def run_scenario(sandbox):
        click(sandbox, plain=True)
        assert list_posts(sandbox) == [("Deploy *now*?", None, False)]

    crash_test(handle_with(handle), run_scenario, timeout=2, settle=1)


@pytest.mark.parametrize(("can_edit", "visible_to"), [(False, None), (True, "ada")])
def test_edit_falls_back_to_a_reply_with_the_same_visibility(sandbox, can_edit, visible_to):
    async def handle(inbound):
        assert (await inbound.edit_message()).status == "suppressed"
        await inbound.edit_message("Deployed")

    sandbox.start(handle_with(handle), edit=can_edit)
    click(sandbox, visible_to=visible_to)
    assert list_posts(sandbox)[1:] == [("Deployed", visible_to, False)]


def test_edit_of_an_unrecorded_message_uses_its_platform_id(sandbox):
    async def handle(inbound):
        await inbound.edit_message("Deployed")

    sandbox.start(handle_with(handle))
    sandbox.run(lambda messages: messages.send("qa:#room", "Deploy?", buttons=["Yes"], durability="disabled"))
    sandbox.platform.press(sandbox.platform.shown()[0], "Yes")
    sandbox.settle()
    assert list_posts(sandbox) == [("Deployed", None, False)]


def test_edit_of_a_message_without_an_id_is_never_public(sandbox):
    async def handle(inbound):
        await inbound.edit_message("Deployed")

    sandbox.start(handle_with(handle))
    sandbox.say("#room", sender="ada", kind="action", value="Yes", message=None)
    assert list_posts(sandbox) == [("Deployed", "ada", False)]


def test_click_methods_reject_other_events(sandbox):
    errors = []

    async def handle(inbound):
        for method in (inbound.edit_message, inbound.show_toast):
            with pytest.raises(InvalidMessage, match="requires a button click") as caught:
                await method("Done")
            errors.append(caught.value)

    sandbox.start(lambda messages: messages.on_message(handle))
    sandbox.say("ada", "hi")
    assert len(errors) == 2


def test_toast_replaces_the_acknowledgement_and_is_not_repeated(sandbox):
    async def handle(inbound):
        await inbound.show_toast("Saved")
        assert inbound.attempt == 2

    sandbox.start(handle_with(handle))
    click(sandbox)
    assert sandbox.platform.list_toasts() == ["Saved"]
    assert list_calls(sandbox, "send", "show_toast", "acknowledge") == ["send", "show_toast"]


@pytest.mark.parametrize(
    ("settings", "delay", "visible_to"),
    [({}, 3, "ada"), ({"toasts": False}, 0, "ada"), ({"toasts": False, "ephemeral": False}, 0, None)],
)
def test_toast_falls_back_to_a_reply(sandbox, settings, delay, visible_to):
    async def handle(inbound):
        await asyncio.sleep(delay)
        await inbound.show_toast("Saved")
        assert inbound.attempt == 2

    sandbox.start(handle_with(handle), **settings)
    click(sandbox)
    assert list_posts(sandbox)[1:] == [("Saved", visible_to, False)]
    assert list_calls(sandbox, "show_toast", "acknowledge") == ["acknowledge"]


@pytest.mark.parametrize("has_handler", [True, False])
def test_click_without_a_toast_is_acknowledged_promptly(sandbox, has_handler):
    def setup(messages):
        messages.on_message(hang)
        messages.on_action("Yes" if has_handler else "No")(ignore)

    sandbox.start(setup)
    if not has_handler:
        sandbox.platform.say("#room", "This occupies the conversation")
    press_button(sandbox)
    sandbox.advance(0.5)
    assert list_calls(sandbox, "acknowledge") == ["acknowledge"]


def register_commands(messages):
    messages.on_command("/Deploy", description="Deploy a branch")(ignore)
    messages.on_command("debug")(ignore)


def test_registration_is_retried(sandbox, caplog):
    sandbox.platform.fail(create_rejection("transient"), method="register_commands", times=3)
    sandbox.start(register_commands)
    sandbox.run(lambda _: asyncio.sleep(10))
    assert sandbox.platform.list_commands() == {"deploy": "Deploy a branch"}
    assert caplog.text.count("cannot register its commands") == 1


def test_rejected_registration_does_not_stop_receiving(sandbox, caplog):
    sandbox.platform.fail(create_rejection("invalid_payload"), method="register_commands")
    sandbox.start(register_commands)
    sandbox.say("ada", "/deploy")
    sandbox.run(lambda _: asyncio.sleep(10))
    assert [event.status for event in sandbox.run(lambda messages: messages.state.list())] == ["handled"]
    assert len(list_calls(sandbox, "register_commands")) == caplog.text.count("cannot register its commands") == 1


def test_nothing_is_registered_without_a_description(sandbox):
    sandbox.start(lambda messages: messages.on_command("debug")(ignore))
    sandbox.say("ada", "/debug")
    assert list_calls(sandbox, "register_commands") == []


def test_invalid_description_is_rejected(create_bot):
    with pytest.raises(InvalidConfig, match="description of /deploy"):
        create_bot().on_command("deploy", description=" ")(ignore)
    with pytest.raises(InvalidConfig, match="description requires the name"):
        create_bot().on_command(ignore, description="Anything")
