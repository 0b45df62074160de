"""Reads the files in `deploy/`, and describes each service that they define."""

import json
import re
import shlex
import signal
from configparser import ConfigParser
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.system.docs.pages import ROOT

DEPLOY_DIRECTORY = ROOT / "deploy"
MANUAL = (ROOT / "docs/deployment.md").read_text().replace("\\\n", "")
DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text().replace("\\\n", "")
COMPOSE = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())


class Service(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    config_path: Path
    secret_paths: set[str]
    """The secret files that the service can read."""
    volume: str
    """The only directory that outlives the service."""
    stop_timeout: float
    reload_signal: signal.Signals
    health_command: list[str] | None


def read_unit():
    parser = ConfigParser(interpolation=None)
    parser.read(DEPLOY_DIRECTORY / "sendledger.service")
    return parser["Service"]


def get_instruction(name):
    """Return the arguments of the Dockerfile's only instruction `name`."""
    [arguments] = re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)
    return arguments


def _parse_environment(assignments):
    return dict(assignment.split("=", 1) for assignment in shlex.split(assignments))


def _parse_reload_signal(pattern, text):
    return signal.Signals[f"SIG{re.search(rf'{pattern}kill -(\w+)', text)[1]}"]


def _read_systemd_service():
    unit = read_unit()
    return Service(
        command=shlex.split(unit["ExecStart"]),
        environment=_parse_environment(unit["Environment"]),
        config_path=DEPLOY_DIRECTORY / re.search(r"install .* (config/\S+)", MANUAL)[1],
        secret_paths=set(re.findall(r"/dev/stdin (\S+)", MANUAL)),
        volume=f"/var/lib/{unit['StateDirectory']}",
        stop_timeout=float(unit["TimeoutStopSec"]),
        reload_signal=_parse_reload_signal("", unit["ExecReload"]),
        health_command=None,
    )


def _read_docker_service():
    run_command = re.search(r"docker run .*", MANUAL)[0]
    return Service(
        command=json.loads(get_instruction("CMD")),
        environment=_parse_environment(get_instruction("ENV")),
        config_path=DEPLOY_DIRECTORY / re.search(r"COPY (\S+) /etc/sendledger\n", DOCKERFILE)[1] / "sendledger.toml",
        secret_paths=set(re.findall(r":(/run/secrets/\w+)", run_command)),
        volume=re.search(r"--volume \w+:(\S+)", run_command)[1],
        stop_timeout=float(re.search(r"--stop-timeout (\d+)", run_command)[1]),
        reload_signal=_parse_reload_signal("docker exec .*", MANUAL),
        health_command=json.loads(get_instruction("HEALTHCHECK").partition(" CMD ")[2]),
    )


def _read_compose_service(name):
    image, service = _read_docker_service(), COMPOSE["services"][name]
    sources = {target: source for source, target, *_ in (mount.split(":") for mount in service["volumes"])}
    [volume] = [target for target, source in sources.items() if source in COMPOSE["volumes"]]
    return image._replace(
        command=service.get("command", image.command),
        config_path=DEPLOY_DIRECTORY / sources["/etc/sendledger"] / "sendledger.toml",
        secret_paths={f"/run/secrets/{secret}" for secret in service["secrets"]},
        volume=volume,
        stop_timeout=float(service["stop_grace_period"].removesuffix("s")),
        reload_signal=_parse_reload_signal("docker compose exec .*", MANUAL),
    )


SERVICES = {
    "systemd": _read_systemd_service(),
    "docker": _read_docker_service(),
    "compose-bot": _read_compose_service("bot"),
    "compose-console": _read_compose_service("console"),
}
