from tests.ops.web.clients import build_auth_header
from tests.support.wait import wait_until


async def test_channel_is_paused_with_the_actor_and_resumed(client, worker, platform):
    browser = await client.sign_in()
    assert 'action="/pause"' in (await browser.get("/")).text
    response = await browser.submit("/pause", channel="qa")
    page = await browser.get(response.headers["Location"])
    assert "The channel was paused" in page.text and 'action="/resume"' in page.text
    pause = (await worker.state.channel("qa")).operator_pause
    assert pause.by.endswith(" (console)") and f"by {pause.by}" in page.text
    assert (await browser.get("/health", headers=build_auth_header())).status == 503
    await worker.enqueue("qa:ann", "Hello")
    await browser.submit("/resume", channel="qa")
    assert await wait_until(platform.texts) == ["Hello"]


async def test_unknown_channel_is_rejected(client):
    browser = await client.sign_in()
    for path in ("/pause", "/resume"):
        response = await browser.submit(path, channel="qaa")
        assert response.status == 422 and "Unknown channel" in response.text


async def test_overview_lists_problems_first_among_many_channels(serve):
    client = await serve({f"tenant{index:02}": {"type": "qa"} for index in range(60)})
    browser = await client.sign_in()
    await browser.submit("/pause", channel="tenant59")
    text = (await browser.get("/")).text
    assert text.index("<bdi>tenant59") < text.index("<bdi>tenant00") and text.count("<bdi>tenant") == 20
    assert "Showing 20 of 60 channels" in text and "59 without a worker" in text
