import asyncio
import html
import json
import re
from datetime import UTC, datetime

import pytest

from sendledger import Failure, File, Messages
from sendledger.ops.web import actions, pages
from tests.ops.web.clients import (
    MESSAGES_PATH,
    build_auth_header,
    create_failed_message,
    create_held_message,
    wait_for_dead_letter,
)
from tests.support.engines import create_qa, create_rejection, report_delivery
from tests.support.wait import wait_for_event, wait_for_status, wait_until


@pytest.fixture
async def browser(client):
    return await client.sign_in()


async def submit_command(browser, id, command, page=None):
    page = page or await browser.get(f"/messages/{id}")
    assert f'name="command" value="{command}"' in page.text
    return await browser.submit(f"/messages/{id}", command=command, version=page.get_field("version"))


async def submit_selection(browser, id, command):
    page, name = await browser.get("/attention"), f"select-{id}"
    assert f'name="command" value="{command}"' in page.text
    return await browser.submit("/attention", command=command, **{name: page.get_field(name)})


@pytest.mark.parametrize(
    ("create_message", "command", "event", "status", "copies"),
    [
        (create_held_message, "sent", "found", "sent", 0),
        (create_held_message, "resend", "resend_chosen", "sent", 1),
        (create_held_message, "dismiss", "cancelled", "cancelled", 0),
        (create_failed_message, "retry", "retried", "sent", 1),
        (create_failed_message, "dismiss", "cancelled", "cancelled", 0),
    ],
)
@pytest.mark.parametrize("submit", [submit_command, submit_selection])
async def test_command_records_an_event_with_the_actor(
    browser, worker, platform, submit, create_message, command, event, status, copies
):
    id = await create_message(worker)
    assert (await submit(browser, id, command)).status == 303
    await wait_for_status(worker, id, status)
    assert (await wait_for_event(worker, id, event)).by == "ops (console)"
    assert len(platform.texts()) == copies
    assert "Nothing needs attention" in (await browser.get("/attention")).text


@pytest.mark.parametrize(("command", "expected_status"), [("resend", 303), ("sent", 409), ("dismiss", 409)])
async def test_command_for_an_earlier_attempt_changes_nothing(browser, worker, platform, command, expected_status):
    id = await create_held_message(worker)
    stale_page = await browser.get(f"/messages/{id}")
    platform.fail(Failure("transient", "no response"))
    await submit_command(browser, id, "resend", stale_page)

    async def is_held_again():
        state = await worker.state.get(id)
        return state.attempts == 2 and state.job.is_held

    await wait_until(is_held_again)
    assert (await submit_command(browser, id, command, stale_page)).status == expected_status
    assert await is_held_again()


async def test_dead_letter_is_retried(browser, database_url):
    channel = create_qa(handler_attempts=1)
    messages, reply_texts = Messages(database_url, {"qa": channel}), []

    @messages.on_message
    async def reply(inbound):
        await inbound.reply(reply_texts[0])

    async with messages:
        channel.platform.say("ann", "Hello")
        id = await wait_for_dead_letter(messages)
        reply_texts.append("Fixed")
        await submit_command(browser, id, "retry")
        await wait_until(lambda: "Fixed" in channel.platform.texts())
    page = (await browser.get(f"/messages/{id}")).text
    assert "Fixed" in page
    sender_urls = re.findall(r'href="([^"]+sender=[^"]+)"', page)
    assert ["Hello" in (await browser.get(url)).text for url in sender_urls] == [True, True]


async def test_paused_channel_is_resumed(browser, worker, platform):
    platform.fail(create_rejection("auth"))
    platform.fail(create_rejection("auth"), method="probe", times=float("inf"))
    await worker.send("qa:ann", "Hello")
    assert "refused as auth" in (await browser.get("/")).text
    page = await browser.get("/attention")
    assert "refused as auth" in page.text and 'Needs attention <span class="badge warning">1<' in page.text
    response = await browser.submit("/resume", channel="qa", return_to=page.get_field("return_to"))
    assert "The channel was resumed" in (await browser.get(response.headers["Location"])).text
    assert await wait_until(platform.texts) == ["Hello"]


async def test_form_submitted_twice_sends_once_with_the_actor_tag(browser, worker, platform):
    page = await browser.get((await browser.get("/send")).headers["Location"])
    form = {"key": page.get_field("key"), "to": "qa:ann", "text": "One\r\ntwo"}
    first, second = await asyncio.gather(browser.submit("/send", **form), browser.submit("/send", **form))
    assert first.headers["Location"] == second.headers["Location"]
    await wait_for_status(worker, form["key"], "sent")
    edited = await browser.submit("/send", **form | {"text": "Other text"})
    assert (edited.status, "Other text" in edited.text, edited.get_field("key") == form["key"]) == (409, True, False)
    reloaded = await browser.submit("/send", **form | {"text": "Other text"})
    assert reloaded.get_field("key") == edited.get_field("key")
    assert platform.texts() == ["One\ntwo"]
    assert [summary.key for summary in await worker.state.list(tag="by:ops")] == [form["key"]]


async def test_only_sending_requires_channel_secrets(serve):
    browser = await (await serve({"qa": {"type": "qa", "webhook_secret": "${NEVER_SET}"}})).sign_in()
    response = await browser.submit("/send", key="k", to="qa:ann", text="Draft text")
    assert (response.status, "NEVER_SET" in response.text, "Draft text" in response.text) == (503, True, True)


async def test_search_box_accepts_every_identifier(browser, worker):
    result = await worker.send("qa:ann", "Hello", key="order:1", tags=["alone", "both"])
    await worker.send("qa:ann", "Again", tags=["both"])
    expected = dict.fromkeys([result.id, "order:1", result.receipt.primary_id, "alone"], f"/messages/{result.id}")
    expected |= {"both": "/messages?tag=both", "qa:ann": "/conversation?to=qa:ann", "Again": "/messages?text=Again"}
    assert {q: (await browser.get("/find", params={"q": q})).headers["Location"] for q in expected} == expected


@pytest.mark.parametrize("path", ["/messages?channel=qa&key=", "/conversation?to=qa:ann", "/attention?status=failed"])
async def test_pagination_lists_each_message_once(browser, worker, monkeypatch, path):
    monkeypatch.setattr(pages, "PAGE_SIZE", 2)
    ids, listed_ids = [await create_failed_message(worker) for _ in range(5)], []
    while path:
        page = (await browser.get(path)).text
        listed_ids += re.findall(r'href="/messages/([^"]+)"', page)
        next_link = re.search(r'href="([^"]+)">(Older|Earlier)<', page)
        path = next_link and next_link[1].replace("&amp;", "&")
    assert sorted(listed_ids) == sorted(ids)


async def test_invalid_url_gets_a_page_that_names_the_cause(browser):
    for path, status, fragment in [
        ("/messages?status=faild", 422, "did you mean"),
        ("/messages?since=soon", 422, "is not a time"),
        ("/messages?limit=5", 422, "Unknown filter"),
        ("/messages?self=1", 422, "Unknown filter"),
        ("/conversation?to=qa:ann&after=-5", 422, "after"),
        ("/messages?key=%00", 422, "must be text"),
        ("/attention?before=99999999999999999999", 422, "must be an integer"),
        ("/conversation", 422, "channel:target"),
        ("/messages/none", 404, "No message has"),
        ("/messages?text=%00%ff", 422, "text"),
        ("/send?key=order-1", 422, "key"),
        ("/nowhere", 404, "Not found"),
    ]:
        response = await browser.get(path)
        assert (response.status, fragment in response.text) == (status, True), path


async def test_erased_message_shows_only_the_actor(browser, worker):
    id = (await worker.send("qa:ann", "Private text")).id
    await worker.until_idle()
    await worker.state.erase("qa:ann", by="privacy")
    for path in ("/", "/messages", f"/messages/{id}"):
        page = await browser.get(path)
        assert (page.status, "erased" in page.text, "Private" in page.text) == (200, True, False)
    assert "by privacy" in page.text
    assert (await browser.get(f"{MESSAGES_PATH}/{id}", headers=build_auth_header())).status == 410


async def test_message_due_in_year_9999_can_be_viewed_and_cancelled(browser, worker):
    id = (await worker.enqueue("qa:ann", "Later", send_at=datetime(9999, 12, 31, 12, tzinfo=UTC))).id
    await submit_command(browser, id, "dismiss")
    assert await worker.state.counts() == {"cancelled": 1}


async def test_reaction_and_ephemeral_message_are_labelled(browser, worker):
    sent = await worker.send("qa:#room", "Hello")
    reaction = await worker.add_reaction(sent, "👍")
    await worker.send("qa:#room", "Psst", visible_to="ada")

    assert "Adds the reaction 👍" in (await browser.get(f"/messages/{reaction.id}")).text
    conversation = (await browser.get("/conversation?to=qa:%23room")).text
    assert "Adds the reaction 👍" in conversation
    assert "visible only to <bdi>ada" in conversation
    assert "Adds the reaction 👍" in "".join([chunk async for chunk in worker.state.export("csv")])


async def test_undeliverable_message_needs_attention_until_it_is_dismissed(browser, worker):
    result = await worker.send("qa:ann", "Hello")
    await report_delivery(worker, result, "undeliverable", "no such user")
    for path in ("/", "/messages", "/attention", f"/messages/{result.id}"):
        page = (await browser.get(path)).text
        assert "no such user" in page and 'good">sent<' not in page, path
    message = json.loads((await browser.get(f"{MESSAGES_PATH}/{result.id}", headers=build_auth_header())).text)
    assert (message["status"], message["delivery"]) == ("undeliverable", "undeliverable")
    await submit_selection(browser, result.id, "dismiss")
    assert "Nothing needs attention" in (await browser.get("/attention")).text


async def test_edited_and_deleted_messages_say_so(browser, worker):
    sent = await worker.send("qa:ann", "100 EUR", key="price")
    await worker.edit(sent, "200 EUR")
    page = (await browser.get(f"/messages/{sent.id}")).text
    assert re.findall(r'<h2>(\w+) text</h2>\s*<p class="text">([^<]+)', page) == [
        ("Current", "200 EUR"),
        ("Original", "100 EUR"),
    ]
    assert re.search(r"edited<.*200 EUR", (await browser.get("/messages?key=price")).text)
    message = json.loads((await browser.get(f"{MESSAGES_PATH}/price", headers=build_auth_header())).text)
    assert (message["text"], message["revision"]["text"]) == ("100 EUR", "200 EUR")
    await worker.delete(sent)
    assert "deleted from the chat" in (await browser.get(f"/messages/{sent.id}")).text


async def test_message_page_has_the_response_of_each_attempt(browser, worker, platform):
    platform.fail(Failure("transient", "HTTP 502 Bad Gateway", not_posted=True))
    result = await worker.send("qa:ann", "Hello")
    card = (await browser.get(f"/messages/{result.id}")).text.partition("<h2>Attempts")[2].partition("</section>")[0]
    assert re.findall("<code>(.*)</code>", card) == [
        "transient: HTTP 502 Bad Gateway",
        f"platform id {result.receipt.primary_id}",
    ]


async def test_message_is_shown_within_its_conversation(browser, worker, monkeypatch):
    def list_numbers(page):
        return [int(number) for number in re.findall(r'bubble text"><bdi>(\d+)', page)]

    async def follow_link(page, label):
        return (await browser.get(html.unescape(re.search(f'href="([^"]+)">(<bdi>)?{label}<', page)[1]))).text

    monkeypatch.setattr(pages, "PAGE_SIZE", 4)
    ids = [(await worker.send("qa:ann", str(number))).id for number in range(12)]
    page = (await browser.get(f"/messages/{ids[4]}")).text
    assert list_numbers(page) == [1, 2, 3, 4, 5, 6, 7]
    page = await follow_link(page, "qa:ann")
    assert list_numbers(page) == [2, 3, 4, 5]
    assert list_numbers(page.partition('id="current"')[2]) == [4, 5]
    assert list_numbers(await follow_link(page, "Earlier")) == [0, 1]
    assert list_numbers(await follow_link(page, "Later")) == [6, 7, 8, 9]


async def test_search_shows_reasons_and_a_bounded_total(browser, worker, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_SIZE", 2)
    monkeypatch.setattr(pages, "MAX_MATCH_COUNT", 3)
    await worker.send("qa:ann", "Hello")
    for _ in range(3):
        await create_failed_message(worker)
    page = (await browser.get("/messages?status=failed")).text
    assert "<h2>3 messages" in page and page.count("refused as permission") == 2
    assert "More than 3 messages" in (await browser.get("/messages")).text


async def test_selection_reports_the_messages_that_have_changed(browser, worker):
    ids = [await create_failed_message(worker) for _ in range(2)]
    selection = re.search(r'name="select-all"\s+value="([^"]+)"', (await browser.get("/attention")).text)[1]
    await worker.state.cancel(ids[0])
    await create_failed_message(worker, "Failed after the page was loaded")
    response = await browser.submit("/attention", command="retry", **{"select-all": selection})
    page = (await browser.get(response.headers["Location"])).text
    assert "1 message was queued again" in page and "Skipped 1 message" in page
    await wait_for_status(worker, ids[1], "sent")
    assert await worker.state.counts() == {"cancelled": 1, "sent": 1, "failed": 1}
    assert (await browser.submit("/attention", command="retry", **{"select-all": "x:y"})).status == 422


async def test_send_form_of_an_earlier_session_keeps_its_text(browser, worker):
    response = await browser.submit("/send", csrf_token="earlier", key="k", to="qa:ann", text="Draft text")
    assert (response.status, "Draft text" in response.text, await worker.state.counts()) == (403, True, {})


def get_link(page, label):
    return html.unescape(re.search(f'href="([^"]+)">{label}<', page.text)[1])


async def test_every_message_of_a_status_can_be_shown_and_selected(browser, worker, monkeypatch):
    monkeypatch.setattr(pages, "PAGE_SIZE", 2)
    monkeypatch.setattr(actions, "MAX_SELECTION_SIZE", 3)
    ids = [await create_failed_message(worker) for _ in range(3)]
    page = await browser.get(get_link(await browser.get("/attention"), "Show all 3"))
    assert "Select all 3" in page.text and "Show all" not in page.text
    await create_failed_message(worker, "Failed after the page was loaded")
    # A row that was checked before Select all is submitted twice.
    fields = {
        "select-all": re.search(r'name="select-all"\s+value="([^"]+)"', page.text)[1],
        f"select-{ids[0]}": page.get_field(f"select-{ids[0]}"),
    }
    assert (await browser.submit("/attention", command="dismiss", **fields)).status == 303
    assert await worker.state.counts() == {"cancelled": 3, "failed": 1}


@pytest.mark.both_databases
async def test_search_links_to_the_export_of_its_matches_and_of_a_sender(browser, database_url):
    async def list_exported_texts(path, label):
        response = await browser.get(get_link(await browser.get(path), label))
        return [json.loads(line)["text"] for line in response.text.splitlines()]

    messages = Messages(database_url, {"qa": (channel := create_qa())})

    @messages.on_message
    async def reply(inbound):
        await inbound.reply("Welcome")

    async with messages:
        channel.platform.say("ann", "Hello")
        await wait_until(channel.platform.texts)
        await create_failed_message(messages, to="qa:bob")
    assert await list_exported_texts("/messages?status=failed&since=2020-01-01T09:00", "JSON Lines") == ["Rejected"]
    assert await list_exported_texts("/messages?sender=qa:ann&text=hello", "JSON Lines") == ["Hello", "Welcome"]


async def test_failed_edit_is_not_listed_as_a_failed_send(browser, worker, platform):
    sent = await worker.send("qa:ann", "100 EUR")
    platform.fail(create_rejection("permission"), method="edit")
    edit = await worker.edit(sent, "200 EUR")
    for path in ("/attention", "/messages?status=failed"):
        assert re.search(r"Edit to.*200 EUR", (await browser.get(path)).text), path
    assert "<h1><bdi>Edit in qa:ann" in (await browser.get(f"/messages/{edit.id}")).text


async def test_edited_message_keeps_its_attachments_in_the_conversation(browser, worker):
    await worker.edit(await worker.send("qa:ann", "100 EUR", attachments=[File(b"x", "bill.pdf")]), "200 EUR")
    assert "bill.pdf" in (await browser.get("/conversation?to=qa:ann")).text
