import asyncio
from urllib.parse import urlencode

import pytest

from sendledger import Failure, File, Messages
from tests.messages.inbound.bots import Bot, refund_with_unknown_outcome
from tests.ops.web.clients import TOKEN, create_failed_message, create_held_message, wait_for_dead_letter
from tests.support.browser import launch_chromium
from tests.support.engines import NO_RECONCILE, create_qa, create_rejection, revoke_credentials
from tests.support.wait import wait_for_status, wait_until

MALICIOUS_TEXT = """"'></title></textarea><img class=planted src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"""


@pytest.fixture
async def page():
    async with launch_chromium() as browser:
        yield await browser.new_page()


async def sign_in(page, token=TOKEN):
    await page.get_by_label("Token").fill(token)
    await click_button(page, "Sign in")


async def open_console(page, client, path):
    await page.goto(client.url + path)
    await sign_in(page)


async def double_click(page, button, delay):
    """Click twice at one position, as a user does, whatever is there by the second click."""
    locator = page.get_by_role("button", name=button, exact=True)
    await locator.click(trial=True)
    box = await locator.bounding_box()
    position = (box["x"] + box["width"] - 10, box["y"] + box["height"] / 2)
    await page.mouse.click(*position)
    await asyncio.sleep(delay)
    await page.mouse.click(*position)
    return await page.get_by_role("status").inner_text()


async def click_button(page, button):
    async with page.expect_navigation():
        await page.get_by_role("button", name=button, exact=True).click()


async def test_operator_signs_in_finds_a_held_message_and_resends_it(client, worker, platform, page):
    id = await create_held_message(worker, "Your parcel is here", key="parcel-7")
    for path in ("/attention", f"/messages/{id}", "/"):
        assert (await page.goto(client.url + path)).status == 401
        assert "parcel" not in await page.content()
    await sign_in(page, "not-the-token")
    assert "not valid" in await page.get_by_role("alert").inner_text()
    await sign_in(page)
    assert TOKEN not in f"{page.url} {await page.content()} {await page.context.cookies()}"

    async with page.expect_navigation():
        await page.get_by_label("Find a message").fill("parcel-7")
        await page.keyboard.press("Enter")
    assert "Held until an operator resolves it" in await page.inner_text("main")
    assert platform.texts() == []
    await click_button(page, "Send it again")
    await wait_for_status(worker, id, "sent")
    assert ["Your parcel is here" in text for text in platform.texts()] == [True]
    assert "by ops (console)" in await page.inner_text(".timeline")

    await click_button(page, "Sign out")
    assert (await page.goto(f"{client.url}/messages/{id}")).status == 401


async def test_operator_completes_a_held_step(client, database_url, page):
    async with Bot(database_url, refund_with_unknown_outcome) as bot:
        bot.platform.say("ann", "Refund order 7")
        id = await wait_for_dead_letter(bot)
        await open_console(page, client, "/attention")
        assert "Check whether refund had its effect" in await page.inner_text(".attention-item")
        await page.goto(f"{client.url}/messages/{id}")
        # A slow commit of the step's start adds an earlier warning, for an attempt that timed out before its call.
        warnings = await page.locator(".timeline .warning").all_inner_texts()
        assert any("The step may or may not have run" in warning for warning in warnings)

        await page.get_by_label("result").fill("r1")
        await click_button(page, "It completed")
        assert "must be JSON" in await page.inner_text("main")
        await page.goto(f"{client.url}/messages/{id}")
        await page.get_by_label("result").fill('"r1"')
        await click_button(page, "It completed")
        await wait_until(lambda: "Refund r1" in bot.platform.texts())
        assert "by ops (console)" in await page.inner_text(".timeline")


async def test_malicious_text_is_escaped_and_fits_a_narrow_viewport(client, database_url, page):
    channel = create_qa(**NO_RECONCILE, handler_attempts=1, preview_interval=0.01)
    messages, name = Messages(database_url, {"qa": channel}), MALICIOUS_TEXT.replace("/", "")
    to, options = f"qa:{name}", {"key": MALICIOUS_TEXT, "tags": [MALICIOUS_TEXT], "plain": True}

    @messages.on_message
    async def raise_error(inbound):
        raise ValueError(MALICIOUS_TEXT)

    async with messages:
        channel.platform.say(name, MALICIOUS_TEXT)
        dead_letter_id = await wait_for_dead_letter(messages)
        await messages.until_idle()
        async with messages.live(to, plain=True) as live:
            await live.append(MALICIOUS_TEXT)
            await wait_until(lambda: MALICIOUS_TEXT in channel.platform.texts())
        extras = {"attachments": [File(b"x", MALICIOUS_TEXT)], "buttons": [MALICIOUS_TEXT]}
        channel.platform.fail(create_rejection("permission"))  # A rejected attachment has a fallback.
        failed_id = await create_failed_message(messages, MALICIOUS_TEXT + "x" * 300, to, **options, **extras)
        revoke_credentials(channel.platform, Failure("auth", MALICIOUS_TEXT, not_posted=True))
        await messages.send(to, MALICIOUS_TEXT, plain=True)
    queries = [
        ("/messages", {"tag": MALICIOUS_TEXT}),
        ("/find", {"q": "planted onerror"}),
        ("/conversation", {"to": to}),
    ]
    paths = ["/", "/attention", *(f"/messages/{id}" for id in (dead_letter_id, failed_id, live.id))]
    console_messages = []
    await page.set_viewport_size({"width": 380, "height": 700})
    await page.goto(client.url)
    await sign_in(page)
    page.on("console", lambda message: console_messages.append(message.text))
    for path in [*paths, *(f"{path}?{urlencode(query)}" for path, query in queries)]:
        await page.goto(client.url + path)
        assert "<img class=planted src=x onerror=alert(1)>" in await page.inner_text("main"), path
        assert await page.locator(".planted, script").count() == 0, path
        assert await page.evaluate("document.documentElement.scrollWidth") <= 380, path
    await page.goto(f"{client.url}/send?{urlencode({'to': MALICIOUS_TEXT})}")
    await page.get_by_label("Text").fill(f"\n{MALICIOUS_TEXT}")
    await click_button(page, "Send")
    assert [await page.input_value(f"[name={name}]") for name in ("to", "text")] == [
        MALICIOUS_TEXT,
        f"\n{MALICIOUS_TEXT}",
    ]
    assert [line for line in console_messages if "Content Security Policy" in line] == []


@pytest.mark.parametrize("width", [1240, 380])
async def test_message_is_found_by_two_quoted_words(client, worker, page, width):
    for text in ("Your refund is late", "A late parcel, and no refund", "We are sorry for the LATE refund"):
        expected = await worker.send("qa:ann", text)
    await page.set_viewport_size({"width": width, "height": 700})
    await open_console(page, client, "/")
    async with page.expect_navigation():
        await page.get_by_label("Find a message").fill('"late refund"')
        await page.keyboard.press("Enter")
    assert await page.locator(".messages tbody tr").count() == 1
    await page.get_by_role("link", name="We are sorry").click()
    await page.wait_for_url(f"**/messages/{expected.id}")


async def test_thirty_held_messages_are_resolved_in_one_action(client, worker, platform, page):
    for number in range(30):
        await create_held_message(worker, to=f"qa:user{number}")
    await open_console(page, client, "/attention")
    unseen_id = await create_held_message(worker, "Held after the page was loaded")
    await page.get_by_label("Select all 30").check()
    await click_button(page, "It is in the chat")
    assert await page.get_by_role("status").inner_text() == "30 messages were recorded as being in the chat."
    assert await worker.state.counts() == {"sent": 30, "unknown_after_send": 1}
    assert (await worker.state.get(unseen_id)).is_held
    assert platform.texts() == []


@pytest.mark.parametrize("delay", [0, 0.3])
async def test_double_click_back_and_reload_dismiss_only_the_selected_row(client, worker, page, delay):
    ids = [await create_failed_message(worker, f"Row {number}") for number in range(3)]
    await open_console(page, client, "/attention")
    await page.get_by_label("Select Row 2").check()
    await page.get_by_role("button", name="Dismiss").dblclick(delay=delay * 500)
    assert await worker.state.counts() == {"failed": 3}
    assert await double_click(page, "Dismiss permanently", delay) == "1 message was dismissed."
    for navigate in (page.reload, page.go_back, page.reload):
        await navigate()
        assert await page.locator("[name]:checked").count() == 0
    assert [(await worker.state.get(id)).status for id in ids] == ["failed", "failed", "cancelled"]


async def test_back_does_not_restore_select_all(client, worker, page):
    await create_failed_message(worker)
    await open_console(page, client, "/attention")
    await page.get_by_label("Select all").check()
    await page.get_by_role("button", name="Dismiss").click()
    await click_button(page, "Dismiss permanently")
    await create_failed_message(worker, "Another")
    await page.go_back()
    assert "Another" in await page.inner_text("main")
    assert await page.locator("[name]:checked").count() == 0


@pytest.mark.parametrize("delay", [0, 0.3])
async def test_double_click_resends_once_and_says_so(client, database_url, page, delay):
    async with Messages(database_url, {"qa": create_qa(**NO_RECONCILE)}) as worker:
        id = await create_held_message(worker)
    await open_console(page, client, f"/messages/{id}")
    assert await double_click(page, "Send it again", delay) == "The message was queued to be sent again."
    for navigate in (page.reload, page.go_back, page.reload):
        await navigate()
    assert [step.type for step in (await worker.state.timeline(id)).steps if step.by] == ["resend_chosen"]


async def test_dismiss_can_be_abandoned(client, worker, page):
    id = await create_failed_message(worker)
    await open_console(page, client, f"/messages/{id}")
    await page.get_by_role("button", name="Dismiss").click()
    assert "cannot be undone" in await page.locator("dialog:modal").inner_text()
    await page.get_by_role("button", name="Go back").click()
    assert (await page.get_by_role("dialog").count(), await worker.state.counts()) == (0, {"failed": 1})


@pytest.mark.parametrize("query", ["?done=retry", ""])
async def test_new_page_ignores_clicks_on_commands_at_first(client, worker, page, query):
    """The second click of a double-click on a button or a link can arrive here, with a command at its position."""
    id = await create_failed_message(worker)
    await open_console(page, client, "/")
    session = await page.context.new_cdp_session(page)
    await session.send("Animation.setPlaybackRate", {"playbackRate": 0})
    await page.goto(f"{client.url}/messages/{id}{query}")
    button = page.get_by_role("button", name="Retry")
    assert await button.evaluate("button => getComputedStyle(button).pointerEvents") == "none"
    await session.send("Animation.setPlaybackRate", {"playbackRate": 1})
    await click_button(page, "Retry")


@pytest.mark.parametrize("delay", [0, 0.3])
async def test_send_form_sends_once_after_double_click_back_and_reload(client, worker, platform, page, delay):
    await open_console(page, client, "/send?to=qa:ann")
    await page.get_by_label("Text").fill("Hello")
    assert await double_click(page, "Send", delay) == "The message was recorded."
    for navigate in (page.go_back, page.reload):
        await navigate()
        assert await page.inner_text("h1") == "This form was already submitted"
    await page.get_by_role("link", name="Write another").click()
    await page.get_by_label("Text").fill("Second")
    await click_button(page, "Send")
    await worker.until_idle()
    assert platform.texts() == ["Hello", "Second"]


async def test_unsent_message_survives_the_end_of_its_session(client, worker, platform, page):
    await open_console(page, client, "/send?to=qa:ann")
    await page.get_by_label("Text").fill("Line one\n<b>two</b>")
    await page.context.clear_cookies()
    await click_button(page, "Send")
    assert "the message was not sent" in await page.get_by_role("status").inner_text()
    await sign_in(page, "not-the-token")
    await sign_in(page)
    assert await page.get_by_label("Text").input_value() == "Line one\n<b>two</b>"
    assert await worker.state.counts() == {}
    await click_button(page, "Send")
    await wait_until(platform.texts)
