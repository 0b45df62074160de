"""Runs a real ngIRCd on loopback."""

import os
import shutil
from contextlib import contextmanager

from .ports import allocate_port
from .server_process import run_server_process, skip_or_fail

PASSWORD = "irc-server-password"

_SETTINGS = """
[Global]
Name = irc.test.invalid
Info = test
Listen = 127.0.0.1
Ports = {port}
Password = {password}
MotdPhrase = test
[Limits]
MaxConnectionsIP = 0
MaxPenaltyTime = 0
MaxJoins = 0
MaxNickLength = 30
[Options]
DNS = no
Ident = no
PAM = no
IncludeDir =
"""


@contextmanager
def run_ngircd(directory):
    """Yield the server's port."""
    program = os.environ.get("NGIRCD") or shutil.which("ngircd") or shutil.which("ngircd", path="/usr/sbin")
    if not program:
        skip_or_fail("ngIRCd is not installed: install the ngircd package, or set NGIRCD to the program")
    port = allocate_port()
    config_path = directory / "ngircd.conf"
    config_path.write_text(_SETTINGS.format(port=port, password=PASSWORD))
    with run_server_process([program, "-n", "-f", config_path], directory, port):
        yield port
