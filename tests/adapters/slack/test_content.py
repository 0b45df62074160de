"""The text, files and values that handlers receive from Slack's messages and interactions."""

import pytest

from sendledger.adapters.slack import Slack
from sendledger.adapters.slack.events import translate
from sendledger.adapters.slack.payloads import Identity
from tests.adapters.slack.fake_server import CHANNEL_ID, SECRET, TOKEN, USER_ID

BOT = Identity("UBOT", "BBOT")
LOG_FILE = {"id": "F1", "name": "disk.log", "url_private": "https://files.slack.com/a"}


def translate_message(**fields):
    message = {"type": "message", "channel": CHANNEL_ID, "user": USER_ID, "ts": "5.000001"}
    return translate({"event_id": "Ev1", "event": message | fields}, BOT)


def translate_interaction(kind, **fields):
    return translate({"type": kind, "trigger_id": "t1", "user": {"id": USER_ID}} | fields, BOT)


def build_rich_text(*elements):
    return {"type": "rich_text", "elements": [{"type": "rich_text_section", "elements": list(elements)}]}


TABLE = {
    "type": "table",
    "rows": [
        [build_rich_text({"type": "text", "text": "Host"}), {"type": "raw_text", "text": "Load <1>"}],
        [
            build_rich_text({"type": "link", "url": "https://a.example", "text": "a"}),
            {"type": "raw_number", "value": 0},
        ],
    ],
}
TABLE_TEXT = "Host | Load <1>\na (https://a.example) | 0"


@pytest.mark.parametrize(
    ("mrkdwn", "expected"),
    [
        ("<https://a.example/?x=1&amp;y=2>", "https://a.example/?x=1&y=2"),
        ("<https://a.example|the guide>", "the guide (https://a.example)"),
        ("<http://main.py|main.py> <mailto:a@b.example|a@b.example> <tel:555|555>", "main.py a@b.example 555"),
        ("<#C1|general> <#C2|> <@U1|ada> <@U2>", "#general <#C2> <@U1> <@U2>"),
        ("<!here> <!channel|channel> <!subteam^S1|@ops> <!subteam^S2>", "@here @channel @ops @S2"),
        ("<!date^1700000000^{date}|Nov 14>", "Nov 14"),
        ("&lt;https://a.example|x&gt; &amp;lt; *b* a:b:c", "<https://a.example|x> &lt; *b* a:b:c"),
    ],
)
def test_mrkdwn_is_decoded(mrkdwn, expected):
    assert translate_message(text=mrkdwn).body.text == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"text": "see", "blocks": [build_rich_text({"type": "text", "text": "see"}), TABLE]}, f"see\n{TABLE_TEXT}"),
        ({"attachments": [{"fallback": "[no preview available]", "blocks": [TABLE]}]}, TABLE_TEXT),
        ({"blocks": [build_rich_text({"type": "user", "user_id": "U1"}, {"type": "text", "text": "?"})]}, "<@U1>?"),
        (
            {
                "text": ":+1::skin-tone-4: :custom: a:b:c",
                "blocks": [
                    build_rich_text(
                        {"type": "emoji", "name": "+1", "skin_tone": 4}, {"type": "emoji", "name": "custom"}
                    )
                ],
            },
            "👍🏽 :custom: a:b:c",
        ),
        (
            {
                "text": "Alert",
                "blocks": [
                    {"type": "header", "text": {"type": "plain_text", "text": "Alert"}},
                    {"type": "section", "fields": [{"type": "mrkdwn", "text": "a &gt; b"}]},
                    {"type": "image", "alt_text": "graph", "image_url": "https://a.example/g.png"},
                ],
            },
            "Alert\na > b\n[Image: graph, https://a.example/g.png]",
        ),
        (
            {
                "attachments": [
                    {"title": "Build", "title_link": "https://ci.example", "fields": [{"title": "Exit", "value": 1}]}
                ]
            },
            "Build (https://ci.example)\nExit: 1",
        ),
        (
            {"text": "<https://a.example>", "attachments": [{"from_url": "https://a.example", "text": "A preview"}]},
            "https://a.example",
        ),
        ({"files": [{"id": "F1", "is_external": True, "url_private": "https://doc.example"}]}, "https://doc.example"),
    ],
)
def test_blocks_and_attachments_become_text(fields, expected):
    assert translate_message(**fields).body.text == expected


def test_forwarded_message_has_its_text_and_files_and_is_no_mention_or_command():
    share = {"is_share": True, "author_name": "Grace", "text": "<@UBOT> !reset", "files": [LOG_FILE]}
    incoming = translate_message(attachments=[share])
    assert (incoming.kind, incoming.mentioned) == ("message", False)
    assert incoming.body.text == "[Forwarded: Grace]\n<@UBOT> !reset"
    assert [file.name for file in incoming.body.attachments] == ["disk.log"]


@pytest.mark.parametrize(
    ("fields", "is_mention"),
    [
        ({"text": "<@UBOT|ledger> hi"}, True),
        ({"blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": "<@UBOT>"}}]}, True),
        ({"text": "&lt;@UBOT&gt; <@UBOT2> <!here>"}, False),
    ],
)
def test_mention_is_detected(fields, is_mention):
    assert translate_message(**fields).mentioned == is_mention


@pytest.mark.parametrize("fields", [{"user": "USLACKBOT"}, {"user": "USLACK"}, {"subtype": "bot_message"}])
def test_system_sender_is_a_bot(fields):
    assert translate_message(text="automatic", **fields).from_bot


def test_edit_of_only_a_table_is_an_edit():
    message = {"ts": "4.000001", "user": USER_ID, "text": "", "blocks": [TABLE], "edited": {"ts": "5.000000"}}
    incoming = translate_message(subtype="message_changed", message=message, previous_message={"text": ""})
    assert (incoming.kind, incoming.body.text) == ("edit", TABLE_TEXT)


def test_audio_clip_is_a_voice_attachment():
    (file,) = translate_message(files=[LOG_FILE | {"subtype": "slack_audio"}]).body.attachments
    assert file.kind == "voice"


@pytest.mark.parametrize("has_urls", [True, False])
async def test_file_is_read_from_its_download_url(server, has_urls):
    server.files["F1"] = {"content": b"bytes"}
    urls = {"url_private": f"{server.url}/viewer", "url_private_download": f"{server.url}/file/F1"}
    (file,) = translate_message(files=[{"id": "F1"} | (urls if has_urls else {})]).body.attachments
    slack = Slack(TOKEN, server.url, signing_secret=SECRET)
    assert await slack.receiver.download(file) == b"bytes"
    await slack.close()


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        ({"type": "button", "value": "yes"}, "yes"),
        ({"type": "button"}, "pick"),
        ({"type": "overflow", "selected_option": {"value": "a"}}, "a"),
        ({"type": "static_select", "selected_option": None}, ""),
        ({"type": "checkboxes", "selected_options": [{"value": "a"}, {"value": "b"}]}, "a,b"),
        ({"type": "multi_users_select", "selected_users": ["U1", "U2"]}, "U1,U2"),
        ({"type": "conversations_select", "selected_conversation": "C1"}, "C1"),
        ({"type": "datepicker", "selected_date": "2027-01-08"}, "2027-01-08"),
        ({"type": "datetimepicker", "selected_date_time": 1700000000}, "1700000000"),
        ({"type": "rich_text_input", "rich_text_value": build_rich_text({"type": "text", "text": "hi"})}, "hi"),
    ],
)
def test_interactive_element_has_a_value(element, expected):
    container = {"channel_id": CHANNEL_ID, "message_ts": "5.000001", "thread_ts": "4.000001"}
    click = translate_interaction("block_actions", container=container, actions=[element | {"action_id": "pick"}])
    assert (click.kind, click.value, click.platform_id) == ("action", expected, "5.000001")
    assert (click.target.id, click.target.thread) == (CHANNEL_ID, "4.000001")


def test_link_button_and_closed_modal_are_ignored():
    assert translate_interaction("block_actions", actions=[{"type": "button", "action_id": "0.1"}]).kind == "other"
    assert translate({"type": "view_closed", "user": {"id": USER_ID}}, BOT).kind == "other"


def test_modal_submission_has_its_inputs():
    values = {
        "b1": {"title": {"type": "plain_text_input", "value": "Disk"}, "note": {"value": None}},
        "b2": {"level": {"selected_option": {"value": "high"}}, "log": {"type": "file_input", "files": [LOG_FILE]}},
    }
    view = {"callback_id": "report", "state": {"values": values}}
    incoming = translate_interaction("view_submission", view=view)
    assert (incoming.kind, incoming.value, incoming.target.id) == ("action", "report", USER_ID)
    assert (incoming.body.text, len(incoming.body.attachments)) == ("title: Disk\nlevel: high", 1)


def test_shortcuts_are_actions():
    assert translate_interaction("shortcut", callback_id="new").value == "new"
    message = {"ts": "5.000001", "user": "U2", "text": "Disk full"}
    incoming = translate_interaction("message_action", callback_id="file", channel={"id": CHANNEL_ID}, message=message)
    assert (incoming.value, incoming.body.text) == ("file", "[Forwarded: <@U2>]\nDisk full")
