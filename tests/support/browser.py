import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.server_process import skip_or_fail


@asynccontextmanager
async def launch_chromium():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        skip_or_fail("needs chromium on the PATH: apt-get install chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser
        await browser.close()
