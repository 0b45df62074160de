"""Rejects file layouts in which the database file can be opened without its write-ahead log."""

import os
import re
import stat
from pathlib import Path

from ....domain.errors import InvalidConfig

SIDE_FILE_SUFFIXES = ("-wal", "-shm", "-journal")


def list_database_files(database_path: Path) -> list[Path]:
    return [Path(f"{database_path}{suffix}") for suffix in ("", *SIDE_FILE_SUFFIXES)]


def validate_layout(database_path: Path) -> None:
    """`database_path` has its symbolic links resolved."""
    mount_points = _read_mount_points()
    for path in list_database_files(database_path):
        if os.fsencode(path) in mount_points:
            raise InvalidConfig(
                f"{path} is a mount point. SQLite keeps recent commits in {database_path.name}-wal, so they would be "
                "lost with this container. Mount the directory that contains the database instead, for example "
                f"`-v ./data:/data` with sqlite:////data/{database_path.name}"
            )
        if (link_count := _count_hard_links(path)) > 1:
            raise InvalidConfig(
                f"{path} has {link_count} hard links. SQLite keeps a separate write-ahead log for each name, so "
                "commits would be lost. Delete the other links, or replace them with symbolic links or copies"
            )


def _read_mount_points() -> set[bytes]:
    """`os.path.ismount` compares devices, so it misses a bind mount within one file system."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().split(b"\n")
    except OSError:
        return set()
    escaped_paths = (line.split(b" ")[4] for line in lines if line)
    return {re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path) for path in escaped_paths}


def _count_hard_links(path: Path) -> int:
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    return status.st_nlink if stat.S_ISREG(status.st_mode) else 0
