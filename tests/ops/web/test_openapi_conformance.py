"""Sends requests that schemathesis generates from the OpenAPI description, and validates the responses against it."""

import asyncio
import os
import sys
from datetime import timedelta
from pathlib import Path

from sendledger import Messages
from sendledger.messages.admin.submission import Submitter
from sendledger.messages.config import Config
from sendledger.ops.web.auth import Authenticator
from sendledger.ops.web.server import run_server
from tests.ops.web.clients import TOKEN, TOKENS, create_failed_message, create_held_message
from tests.support.engines import NO_RECONCILE, create_qa

CONFIGURATION = f"""
hooks = "{Path(__file__).with_name("schemathesis_hooks.py")}"

[checks]
# A schema cannot express the rules of a channel, or of two fields together. Those are rejected with 422.
positive_data_acceptance.expected-statuses = ["2xx", "404", "409", "410", "422"]

# The channel has no worker, which this endpoint reports with 503.
[[operations]]
include-path = "/health"
checks.not_a_server_error.expected-statuses = ["4xx", "503"]
checks.positive_data_acceptance.expected-statuses = ["503"]
"""


async def test_api_conforms_to_its_description(tmp_path, monkeypatch):
    config = Config(f"sqlite:///{tmp_path}/ledger.db", channels={"qa": {"type": "qa"}})
    async with Messages(config.database, {"qa": create_qa(**NO_RECONCILE)}) as messages:
        await messages.send("qa:ann", "Hello", key="sent")
        await create_failed_message(messages, key="failed")
        await create_held_message(messages, key="held")
        await messages.enqueue("qa:ann", "Later", key="scheduled", send_at=timedelta(days=1))
    # No worker runs, so no generated attachment URL is fetched, and a generated `wait` would run to its end.
    enqueue_and_wait = Submitter.enqueue_and_wait
    monkeypatch.setattr(Submitter, "enqueue_and_wait", lambda self, draft, _: enqueue_and_wait(self, draft, 0))
    (tmp_path / "schemathesis.toml").write_text(CONFIGURATION)
    async with run_server(config, Authenticator(TOKENS), "127.0.0.1:0") as url:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{url}/api/v1/openapi.json"),
            *("--header", f"Authorization: Bearer {TOKEN}", "--checks", "all", "--seed", "1", "--max-examples", "5"),
            *("--phases", "coverage,fuzzing", "--no-color", "--generation-database", "none", "--no-shrink"),
            cwd=tmp_path,
            env=os.environ | {"no_proxy": "*"},
            stdout=asyncio.subprocess.PIPE,
        )
        output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()
    # The generated requests must get past validation.
    recorded = await messages.state.find_many([match.id for match in await messages.state.list(tag="by:ops")])
    assert {message.intent.action for message in recorded.values()} == {"send", "edit", "delete"}
