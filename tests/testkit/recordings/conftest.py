from contextlib import closing

import pytest

from sendledger.testkit import Sandbox


@pytest.fixture(params=["ledger", "export"])
def record(request, tmp_path):
    async def save(messages):
        if request.param == "ledger":
            await messages.state.backup(path)
        else:
            path.write_text("".join([chunk async for chunk in messages.state.export("jsonl")]))

    def run(messages, scenario):
        with closing(Sandbox()) as sandbox:
            sandbox.start(messages, raise_errors=False)
            scenario(sandbox)
            sandbox.settle()
            sandbox.run(save)
        return path

    path = tmp_path / "recording"
    return run
