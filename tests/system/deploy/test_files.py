"""Checks that the deployment files agree with each other and with the engine."""

import tomllib
from pathlib import PurePath

import pytest
from sqlalchemy import make_url

from sendledger.domain.options import ChannelOptions
from sendledger.messages import exit_watchdog
from sendledger.replay.shutdown import Phase, Shutdown
from tests.system.deploy.files import COMPOSE, DEPLOY_DIRECTORY, MANUAL, SERVICES, get_instruction, read_unit
from tests.system.docs.pages import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def read_database_url(service):
    return make_url(tomllib.loads(service.config_path.read_text())["database"])


@pytest.mark.parametrize("name", SERVICES)
async def test_stop_timeout_exceeds_shutdown_deadline(name):
    channels = tomllib.loads(SERVICES[name].config_path.read_text())["channels"].values()
    shutdown = Shutdown(ChannelOptions(grace=channel["grace"]) for channel in channels if "grace" in channel)
    watchdog_delay = exit_watchdog.BLOCKED_POLL_COUNT * exit_watchdog.POLL_SECONDS + exit_watchdog.EXIT_TIMEOUT_SECONDS
    assert SERVICES[name].stop_timeout > shutdown.get_timeout(Phase.ENGINE) + watchdog_delay


@pytest.mark.parametrize("name", SERVICES)
def test_temporary_directory_is_the_volume(name):
    """A subdirectory could be missing from a mount, and Python would then silently use /tmp."""
    assert SERVICES[name].environment["TMPDIR"] == SERVICES[name].volume == get_instruction("VOLUME")


@pytest.mark.parametrize("name", ["systemd", "docker"])
def test_volume_is_the_sqlite_directory(name):
    assert PurePath(read_database_url(SERVICES[name]).database).parent == PurePath(SERVICES[name].volume)


def test_services_do_not_run_as_root():
    assert f"useradd --system --user-group --home-dir {SERVICES['systemd'].volume} {read_unit()['User']}\n" in MANUAL
    assert int(get_instruction("USER").partition(":")[0]) > 0
    assert not any("user" in service for service in COMPOSE["services"].values())


def test_image_and_requirements_match_project():
    assert get_instruction("FROM") == f"python:{(ROOT / '.python-version').read_text().strip()}-slim"
    wheel, _, extras = (DEPLOY_DIRECTORY / "requirements.txt").read_text().strip().removesuffix("]").partition("[")
    assert wheel == f"./wheels/{PROJECT['name']}-{PROJECT['version']}-py3-none-any.whl"
    assert set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()


def test_secrets_are_documented_and_excluded_from_image():
    ignored_names = (DEPLOY_DIRECTORY / ".dockerignore").read_text().splitlines()
    for secret in COMPOSE["secrets"].values():
        path = PurePath(secret["file"])
        assert f"> {path}\n" in MANUAL
        assert str(path.parent) in ignored_names


def test_compose_database_url_matches_postgres_service():
    url = read_database_url(SERVICES["compose-bot"])
    postgres = COMPOSE["services"][url.host]
    environment = postgres["environment"]
    assert (url.username, url.database) == (environment["POSTGRES_USER"], environment["POSTGRES_DB"])
    assert url.password == f"${{file:{environment['POSTGRES_PASSWORD_FILE']}}}"
    assert PurePath(environment["POSTGRES_PASSWORD_FILE"]).name in postgres["secrets"]


def test_postgres_volume_matches_image_version():
    postgres = COMPOSE["services"]["postgres"]
    major_version = int(postgres["image"].removeprefix("postgres:"))
    expected_path = "/var/lib/postgresql" if major_version >= 18 else "/var/lib/postgresql/data"
    assert postgres["volumes"] == [f"postgres:{expected_path}"]
