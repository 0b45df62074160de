"""IRC-specific behaviour: lines, nicks, receipts without ids, and authentication."""

import asyncio
import ssl
import subprocess
from base64 import b64encode
from contextlib import suppress

import pytest

from sendledger import InvalidConfig, InvalidMessage, Messages, mention
from sendledger.adapters import PlatformError
from sendledger.adapters.irc import IRC, receiver
from sendledger.adapters.irc.lines import decode_line
from tests.adapters.irc.local_server import Network
from tests.support.engines import FAST_RETRY
from tests.support.listeners import SETTINGS, SHORT_LEASE_SECONDS, create_recording_engine, get_listener_problem
from tests.support.wait import wait_until


@pytest.fixture
async def network(ngircd):
    async with Network(ngircd) as network:
        yield network


@pytest.fixture
def messages(network, sqlite_url):
    return Messages(sqlite_url, {"irc": network.adapter(rate_limit=False, grace=0, **FAST_RETRY)})


async def run_check(adapter):
    try:
        return await adapter.check()
    except PlatformError as error:
        return error.failure.kind
    finally:
        await adapter.close()


@pytest.mark.parametrize("plain", [True, False])
async def test_text_cannot_inject_commands(messages, network, plain):
    text = "a\r\nPART #x\rQUIT\n\n\x01VERSION\x01\0b&#13;&#10;NICK evil\n```\nJOIN #y\n```"
    async with messages:
        assert (await messages.send(f"irc:{network.channel}", text, plain=plain)).status == "sent"
        written = bytes(network.proxy.written).partition(f"JOIN {network.channel}".encode())[2]
    assert {line.split()[0] for line in written.splitlines() if line} == {b"PRIVMSG", b"PING"}
    sent_text = " ".join(await network.list_bot_texts())
    assert all(word in sent_text for word in ("PART #x", "QUIT", "VERSION", "NICK evil", "JOIN #y"))
    assert "\x01" not in sent_text


@pytest.mark.parametrize("target", ["#a,#b", "#a b", "a\r\nQUIT", "$*", "0", "#" + "é" * 25])
def test_invalid_target_is_rejected(target):
    with pytest.raises(InvalidMessage):
        IRC("127.0.0.1", "bot", tls=False).parse_target(target)


async def test_receipt_has_no_id_and_live_reply_is_sent_once(messages, network):
    async with messages:
        sent = await messages.send(f"irc:{network.channel}", "**first**")
        with pytest.raises(InvalidMessage):
            await messages.edit(sent.id, "other")
        async with messages.live(f"irc:{network.channel}") as live:
            await live.append("sec")
            await live.append("ond")
        await messages.until_idle()
    assert [(part.platform_id, part.edit_token) for part in sent.receipt.parts] == [(None, None)]
    assert await network.list_bot_texts() == ["\x02first\x02", "second"]


async def test_missing_nick_does_not_fail_concurrent_send(messages, network):
    async with messages:
        missing, sent = await asyncio.gather(*(messages.send(f"irc:{to}", "hi") for to in ("nobody", network.person)))
    assert (missing.status, missing.failure.kind, sent.status) == ("failed", "not_found", "sent")
    assert await network.list_bot_texts() == ["hi"]


async def test_reconnects_and_ignores_notices_and_ctcp(messages, network):
    @messages.on_message
    async def handle_message(inbound):
        await inbound.reply(f"{inbound.event.target.kind} {inbound.text}")

    async with messages:
        await wait_until(lambda: any(" JOIN " in line and network.bot in line for line in network.lines))
        network.proxy.close_connections()
        await wait_until(lambda: any(" QUIT " in line for line in network.lines))
        await network.say("\x01VERSION\x01", to=network.bot)
        await network.execute(f"NOTICE {network.bot} :automatic", f"PRIVMSG {network.bot} :\x0304red\x0f")
        assert await wait_until(network.list_bot_texts) == ["direct red"]


async def test_check_reports_invalid_password_closed_channel_and_nick_in_use(network):
    assert await run_check(network.adapter(password="wrong")) == "auth"
    assert await run_check(network.adapter(sasl_password="not offered here")) == "auth"
    assert await run_check(network.adapter(nick=network.person)) == f"connected as {network.person}1"
    await network.execute(f"MODE {network.channel} +i")
    assert await run_check(network.adapter()) == "permission"


@pytest.mark.parametrize(
    ("password", "outcome"), [("s" * 295, "connected as bot"), ("wrong", "auth")], ids=["right", "wrong"]
)
async def test_sasl_completes_before_registration(password, outcome):
    """ngIRCd has no SASL, so the server is scripted. The valid password fills exactly one chunk."""
    script = {
        b"CAP LS 302": b"CAP * LS * :sasl=PLAIN\r\nCAP * LS :account-tag",
        b"CAP REQ :account-tag sasl": b"CAP * ACK :account-tag sasl",
        b"AUTHENTICATE PLAIN": b"AUTHENTICATE +",
        b"AUTHENTICATE " + b64encode(b"\0bot\0" + b"s" * 295): b"",
        b"AUTHENTICATE +": b"903 bot :done",
        b"CAP END": b"001 bot :welcome",
        b"QUIT": b"ERROR :bye",
    }

    async def serve(reader, writer):
        async for line in reader:
            writer.write(script.get(line.strip(), b"904 bot :no" if line.startswith(b"AUTH") else b"") + b"\r\n")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        assert await run_check(IRC("127.0.0.1", "bot", port=port, tls=False, sasl_password=password)) == outcome


async def test_tls_is_default_and_verifies_certificate(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=irc"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "cert", tmp_path / "key")
    script, received_lines = {b"PASS :secret": b"001 bot :welcome", b"QUIT": b"ERROR :bye"}, []

    async def serve(reader, writer):
        with suppress(OSError):
            async for line in reader:
                received_lines.append(line)
                writer.write(script.get(line.strip(), b"") + b"\r\n")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        settings = {"port": server.sockets[0].getsockname()[1], "password": "secret"}
        assert (await run_check(IRC("127.0.0.1", "bot", **settings)), received_lines) == ("transient", [])
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert await run_check(IRC("127.0.0.1", "bot", **settings)) == "connected as bot"


def test_tags_give_message_id_account_and_bot_flag():
    line = "@msgid=m1;+reply=m0;account=Ada;bot :other!u@h PRIVMSG #Ops :bot: !deploy now"
    (event,) = IRC("127.0.0.1", "bot", tls=False).receiver.translate({"line": line, "id": "generated", "nick": "bot"})
    assert (event.event_id, event.sender.id, event.from_bot, event.target.id) == ("m1", "account:ada", True, "#ops")
    assert (event.kind, event.value, event.arguments, event.mentioned) == ("command", "deploy", "now", True)
    assert event.reply_to == "m0"


def test_hex_colour_code_is_stripped():
    line = ":ada!u@h PRIVMSG #ops :\x04FF0000,00ff00!deploy\x04 now"
    (event,) = IRC("127.0.0.1", "bot", tls=False).receiver.translate({"line": line, "id": "generated", "nick": "bot"})
    assert event.body.text == "!deploy now"


@pytest.mark.parametrize(("to", "is_dropped"), [("#ops", False), ("@#ops", True)])
def test_statusmsg_is_dropped(to, is_dropped):
    raw = {"line": f":ada!u@h PRIVMSG {to} :hello", "id": "generated", "nick": "bot"}
    (event,) = IRC("127.0.0.1", "bot", tls=False).receiver.translate(raw)
    assert (event.target.id, event.rejection_reason is not None) == ("#ops", is_dropped)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("FAIL PRIVMSG BLOCKED ada :Your message was filtered", ("failed", "permission", 1)),
        ("FAIL privmsg INVALID_TARGET ada :No such user", ("failed", "not_found", 1)),
        ("FAIL PRIVMSG RATE_LIMITED :Slow down", ("sent", None, 2)),
        ("400 bot PRIVMSG :Unknown error", ("failed", "permission", 1)),
        ("FAIL CHATHISTORY INVALID_PARAMS :Another command", ("sent", None, 1)),
        ("WARN PRIVMSG TRUNCATED :Only a warning", ("sent", None, 1)),
    ],
)
async def test_standard_reply_to_privmsg_is_classified(sqlite_url, response, expected):
    attempts = []

    async def serve(reader, writer):
        async for line in reader:
            command, _, argument = line.decode().strip().partition(" ")
            attempts.extend([argument] * (command == "PRIVMSG"))
            script = {"USER": "001 bot :welcome", "PING": f"PONG server {argument}", "QUIT": "ERROR :bye"}
            script["PRIVMSG"] = response if len(attempts) == 1 else ""
            writer.write(f"{script.get(command, '')}\r\n".encode())
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        adapter = IRC("127.0.0.1", "bot", port=server.sockets[0].getsockname()[1], tls=False, **SETTINGS)
        async with Messages(sqlite_url, {"irc": adapter}) as messages:
            result = await messages.send("irc:ada", "hi")
    assert (result.status, result.failure and result.failure.kind, len(attempts)) == expected


async def test_closed_channel_is_in_health_until_it_is_joined(network, sqlite_url, monkeypatch):
    monkeypatch.setattr(receiver, "PING_INTERVAL_SECONDS", 0.2)
    await network.execute(f"MODE {network.channel} +i")
    messages, _ = create_recording_engine(sqlite_url, network.adapter(**SETTINGS), lease=SHORT_LEASE_SECONDS)

    async def is_healthy():
        return await get_listener_problem(messages) is None

    async with messages:
        problem = await wait_until(lambda: get_listener_problem(messages))
        await network.execute(f"MODE {network.channel} -i")
        await wait_until(is_healthy)
    assert problem.startswith("cannot join channels[0]: permission: 473") and network.channel not in problem


async def test_mention_is_the_nick(messages, network):
    async with messages:
        await messages.send(f"irc:{network.channel}", f"{mention('ada', 'Ada King')} {mention('account:eve', 'eve_')}")
    assert await network.list_bot_texts() == ["ada eve_"]


@pytest.mark.parametrize(
    ("data", "expected"), [("café".encode(), "café"), (b"caf\xe9 \x80", "café €"), ("да".encode()[:3], "д\ufffd")]
)
def test_line_is_decoded_as_utf8_or_windows_1252(data, expected):
    assert decode_line(data) == expected


def test_empty_host_is_rejected():
    with pytest.raises(InvalidConfig, match="host"):
        IRC("", "bot")
