import json
import signal
from urllib.request import ProxyHandler, Request, build_opener

from sendledger.ops.web import auth

APPLICATION = """
import asyncio
from sendledger import Messages
from sendledger.adapters.qa import QA

messages = Messages("sqlite:///application.db", {"app": QA(path="chat.jsonl")})
messages.before_send(lambda message: "Hooked")
asyncio.run(messages.enqueue("app:ann", "Queued on import"))
"""


def test_console_runs_an_application_without_a_configuration(cli, monkeypatch):
    for variable in (auth.TOKENS_VARIABLE, auth.READ_TOKENS_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    (cli.directory / "sendledger.toml").unlink()
    (cli.directory / "bot.py").write_text(APPLICATION)
    process = cli.start("console", "--work", "bot:messages", "--listen", "127.0.0.1:0")
    url, token = (process.stdout.readline().split()[-1] for _ in range(2))
    headers = {"Authorization": f"Bearer {token}", "Idempotency-Key": "k"}
    opener = build_opener(ProxyHandler({}))
    with opener.open(Request(f"{url}/api/v1/messages?wait=30", b'{"to":"app:ann","text":"Hi"}', headers)) as response:
        assert json.load(response)["outcome"] == "sent"
    with opener.open(Request(f"{url}/api/v1/messages/k", headers=headers)) as response:
        assert json.load(response)["tags"][0].startswith("by:os:")
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0
    assert cli.list_texts() == ["Hooked", "Hooked"]
    assert [path.name for path in cli.directory.glob("*.db")] == ["application.db"]


def test_application_requires_the_work_option(cli):
    cli("console", "bot:messages").assert_rejected("--work")
