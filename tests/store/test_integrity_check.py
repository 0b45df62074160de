from sendledger import Messages
from sendledger.domain.outbound.transitions import OUTBOUND
from tests.support.engines import create_qa


async def test_verify_detects_a_corrupted_compiled_lookup(sqlite_url, monkeypatch):
    async with Messages(sqlite_url, {"qa": create_qa()}) as messages:
        result = await messages.send("qa:ann", "hi")
        await messages.until_idle()
    assert (await messages.state.verify()).ok

    key = ("sent", "outbound.acked")
    corrupted = [transition._replace(target="failed") for transition in OUTBOUND.get_transitions(*key)]
    monkeypatch.setitem(OUTBOUND._lookup, key, corrupted)
    # The projections now agree with the corrupted lookup, so only the machine can detect it.
    await messages.state.rebuild()
    [problem] = (await messages.state.verify()).problems
    assert (problem.kind, problem.id) == ("stream", result.id)
    assert "from sent to failed, and the table gives sent" in problem.detail
