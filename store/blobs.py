"""Attachment bytes, stored once under their SHA-256 digest."""

from collections.abc import Iterable, Iterator, Mapping

from sqlalchemy import LargeBinary, bindparam, cast, insert, select

from .schema import blobs
from .sql import CompiledStatement, SqlSession

_has_digest = blobs.c.digest == bindparam("digest", None)
_EXISTS = CompiledStatement(select(blobs.c.digest).where(_has_digest))
_READ = CompiledStatement(select(blobs.c.data).where(_has_digest))
_first = select(blobs.c.digest, cast(blobs.c.data, LargeBinary)).order_by(blobs.c.digest).limit(1)
_FIRST = CompiledStatement(_first)
_NEXT = CompiledStatement(_first.where(blobs.c.digest > bindparam("after", "")))
_INSERT = CompiledStatement(insert(blobs).values(digest=bindparam("digest", None), data=bindparam("data", None)))
_DELETE = CompiledStatement(blobs.delete().where(_has_digest))


def iter_all(session: SqlSession) -> Iterator[tuple[str, bytes]]:
    """Yield each digest with its bytes, reading one at a time."""
    rows = session.run(_FIRST)
    while rows:
        [(digest, data)] = rows
        yield digest, data
        rows = session.run(_NEXT, after=digest)


def exists(session: SqlSession, digest: str) -> bool:
    return bool(session.run(_EXISTS, digest=digest))


def put(session: SqlSession, contents: Mapping[str, bytes]) -> None:
    for digest, data in contents.items():
        if not exists(session, digest):
            session.run(_INSERT, digest=digest, data=data)


def get(session: SqlSession, digest: str) -> bytes | None:
    return next((bytes(data) for (data,) in session.run(_READ, digest=digest)), None)


def delete(session: SqlSession, digests: Iterable[str]) -> None:
    for digest in digests:
        session.run(_DELETE, digest=digest)
