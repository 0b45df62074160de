"""Runs each service's command as a plain process, with its absolute paths under a temporary directory."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import pytest
from sqlalchemy import make_url

from tests.support.ports import allocate_port
from tests.support.telegram_server import TOKEN, TelegramServer
from tests.support.wait import wait_until
from tests.system.deploy.files import DEPLOY_DIRECTORY, SERVICES

CONSOLE_TOKEN = "console-token-of-the-test"
ROTATED_TOKEN = f"{TOKEN}-rotated"


class Deployment:
    def __init__(self, service, root, telegram_url, postgres_url=None):
        self.service, self.root, self.port = service, root, allocate_port()
        self.volume = Path(self.relocate(service.volume))
        self.volume.mkdir(parents=True)
        shutil.copy(DEPLOY_DIRECTORY / "bot.py", root)
        # The last table is the channel's.
        config = self.relocate(service.config_path.read_text()) + f'api_url = "{telegram_url}"\n'
        self.write_secret("telegram_token", TOKEN)
        self.write_secret("console_token", CONSOLE_TOKEN)
        if postgres_url is not None:
            self.write_secret("database_password", make_url(postgres_url).password)
            template = postgres_url.replace(make_url(postgres_url).password, r"\1")
            config = re.sub(r'postgresql://\w+:(\$\{.*\})@[^"]*', template, config)
        (root / "sendledger.toml").write_text(config)

    def relocate(self, text):
        text = re.sub(r"/(var/lib|etc|run)/", rf"{self.root}\g<0>", text)
        return text.replace("0.0.0.0", "127.0.0.1").replace(":8081", f":{self.port}")

    def write_secret(self, name, value):
        """Does nothing if the service has no such secret."""
        for path in map(Path, map(self.relocate, self.service.secret_paths)):
            if path.name == name:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"{value}\n")

    @contextmanager
    def start_process(self, command):
        program = Path(sys.executable).with_name(Path(command[0]).name)
        environment = os.environ | {name: self.relocate(value) for name, value in self.service.environment.items()}
        with subprocess.Popen([program, *map(self.relocate, command[1:])], cwd=self.root, env=environment) as process:
            try:
                yield process
            finally:
                process.kill()

    async def run_health_check(self):
        with self.start_process(self.service.health_command) as process:
            return await asyncio.to_thread(process.wait)

    async def get_status(self, path, token=""):
        """Return None if the port is closed."""
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"authorization": f"Bearer {token}"} if token else {}
        try:
            async with aiohttp.request("GET", url, headers=headers) as response:
                return response.status
        except aiohttp.ClientConnectionError:
            return None

    async def wait_until_healthy(self, process):
        async def is_ready():
            assert process.poll() is None
            return await self.get_status("/readyz") == 200

        await wait_until(is_ready)
        assert await self.get_status("/livez") == 200
        if self.service.health_command is not None:
            assert await self.run_health_check() == 0

    async def stop(self, process):
        process.terminate()
        assert await asyncio.to_thread(process.wait, self.service.stop_timeout) == 0
        if self.service.health_command is not None:
            assert await self.run_health_check() == 1


@pytest.fixture
async def telegram():
    async with TelegramServer() as server:
        yield server


async def check_bot(deployment, telegram):
    with deployment.start_process(deployment.service.command) as process:
        await deployment.wait_until_healthy(process)
        telegram.say(7, "one")
        await wait_until(lambda: telegram.texts(7) == ["You said: one"])
        assert list(deployment.volume.rglob("*.calls")), "the call journal must be in the volume"

        telegram.token = ROTATED_TOKEN
        deployment.write_secret("telegram_token", ROTATED_TOKEN)
        process.send_signal(deployment.service.reload_signal)
        telegram.say(7, "two")
        await wait_until(lambda: telegram.texts(7) == ["You said: one", "You said: two"])
        await deployment.stop(process)


@pytest.mark.parametrize("name", ["systemd", "docker"])
async def test_sqlite_bot_answers_reloads_and_stops(name, tmp_path, telegram):
    await check_bot(Deployment(SERVICES[name], tmp_path, telegram.url), telegram)


async def test_compose_bot_answers_reloads_and_stops(tmp_path, telegram, postgres_url):
    await check_bot(Deployment(SERVICES["compose-bot"], tmp_path, telegram.url, postgres_url), telegram)


async def test_compose_console_reloads_its_token_and_stops(tmp_path, telegram, postgres_url):
    deployment = Deployment(SERVICES["compose-console"], tmp_path, telegram.url, postgres_url)

    async def accepts_token(token):
        return await deployment.get_status("/metrics", token) == 200

    with deployment.start_process(deployment.service.command) as process:
        await deployment.wait_until_healthy(process)
        assert await accepts_token(CONSOLE_TOKEN)
        deployment.write_secret("console_token", f"{CONSOLE_TOKEN}-rotated")
        process.send_signal(deployment.service.reload_signal)
        await wait_until(lambda: accepts_token(f"{CONSOLE_TOKEN}-rotated"))
        await deployment.stop(process)
