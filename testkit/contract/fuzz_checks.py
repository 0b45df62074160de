"""Seeded fuzzing of an adapter's parsers. They may raise only the exceptions that the contract names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from random import Random
from typing import Any

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ...adapters import PlatformError, WebhookRequest, WebhookResponse
from ...domain.errors import InvalidMessage
from .context import CHANNEL, ContractContext, ContractViolation, create_unique_text, require
from .inbound_checks import create_signed_request

# Without these three, no drawn string can name a host that an adapter might call.
_TEXT = st.text(st.characters(exclude_characters=":/."), max_size=12)
_STRATEGIES: dict[str, st.SearchStrategy[Any]] = {
    "text": _TEXT,
    "json": st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
        max_leaves=5,
    ),
}
_EDGE_VALUES: list[Any] = [None, "", [], {}, 0, -1, True, 1 << 70, 1e308, "\0", "\ud800", "²", [None], "9" * 5000]
_EDGE_FRAGMENTS = [*"/:@#!+-_.,;%?[ 0²٣ßİ", "", "//", "9" * 30, "%zz"]
_MISSING = object()


async def check_addresses(context: ContractContext) -> None:
    """A target raises `InvalidMessage`, or has a canonical form that round-trips."""
    adapter, valid, example_count = context.adapter, context.harness.address, context.harness.fuzz_examples
    random, drawn_values = Random(0), _draw_examples("text", example_count)
    spliced = [_splice(valid, random.choice(_EDGE_FRAGMENTS), random) for _ in range(5 * example_count)]
    # The engine rejects other targets before an adapter sees them.
    for target in filter(lambda target: target and target.isprintable(), [valid, *drawn_values, *spliced]):
        with _allow_errors(InvalidMessage, argument=target):
            parsed = adapter.parse_target(target)
            with _allow_errors(argument=target):
                formatted = adapter.format_target(parsed)
                reformatted = adapter.format_target(adapter.parse_target(formatted))
                adapter.get_chat_rates(parsed)
            require(reformatted == formatted, f"{target!r} to have the canonical form {formatted!r}", reformatted)


async def check_payloads(context: ContractContext) -> None:
    request = await context.harness.say(text := create_unique_text())
    raw = (await context.wait_for_text(request, text)).raw
    for payload in _iter_mutations(raw, context.harness.fuzz_examples):
        with _allow_errors(InvalidMessage, argument=payload):
            await context.messages.receive(CHANNEL, payload)


async def check_webhook_payloads(context: ContractContext) -> None:
    """`parse` is called as if `verify` had passed, since a platform signs whatever it sends."""
    request = await create_signed_request(context, create_unique_text())
    request = request._replace(headers={name.lower(): value for name, value in request.headers.items()})
    await context.receiver.account()
    for mutated in _iter_mutated_requests(request, context.harness.fuzz_examples):
        with _allow_errors(ValueError, RecursionError, PlatformError, argument=mutated):
            await context.receiver.verify(mutated)
        with _allow_errors(ValueError, RecursionError, PlatformError, argument=mutated):
            parsed = await context.receiver.parse(request._replace(body=mutated.body))
            with _allow_errors(argument=mutated):
                for incoming in () if isinstance(parsed, WebhookResponse) or mutated.body == request.body else parsed:
                    await context.messages.receive(CHANNEL, incoming)


def _iter_mutated_requests(request: WebhookRequest, example_count: int) -> Iterator[WebhookRequest]:
    random = Random(0)
    for value in "", "é\udcff", "²", "9" * 5000, "a b=c,d":
        yield from (request._replace(headers={**request.headers, name: value}) for name in request.headers)
        yield from (request._replace(query={**request.query, name: value}) for name in request.query)
    bodies = [b"", b"\xff", b"[" * 100_000]
    for _ in range(example_count // 4):
        index = random.randrange(len(request.body) + 1)
        head, tail = request.body[:index], request.body[index:]
        bodies.append(head + random.choice([b"", b"\xff" + tail, tail[1:]]))
    valid = None
    with suppress(ValueError):
        valid = json.loads(request.body)
    bodies += [json.dumps(payload).encode() for payload in _iter_mutations(valid, example_count)]
    yield from (request._replace(body=body) for body in bodies)


def _iter_mutations(valid: Any, example_count: int) -> Iterator[Any]:
    """Yield arbitrary JSON, then `valid` with the value at each path in turn replaced or removed."""
    random, drawn_values = Random(0), _draw_examples("json", example_count)
    yield from drawn_values[::4]
    paths = list(_iter_paths(valid))
    for index in range(max(example_count, len(paths)) if paths else 0):
        value = random.choice(random.choice([_EDGE_VALUES, _EDGE_VALUES, drawn_values, [_MISSING]]))
        yield _replace_at(valid, paths[index % len(paths)], value)


def _iter_paths(value: Any) -> Iterator[tuple[Any, ...]]:
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in _iter_paths(inner))


def _replace_at(document: Any, path: tuple[Any, ...], value: Any) -> Any:
    copy, key = document.copy(), path[0]
    copy[key] = _replace_at(document[key], path[1:], value) if path[1:] else value
    if copy[key] is _MISSING:
        del copy[key]
    return copy


def _splice(text: str, fragment: str, random: Random) -> str:
    index = random.randrange(len(text) + 1)
    return text[:index] + fragment + text[index + random.choice([0, 1, len(text)]) :]


@cache
def _draw_examples(kind: str, example_count: int) -> list[Any]:
    """Drawn once for all adapters, and ahead of their use, since Hypothesis cannot await."""
    values = []

    @settings(
        max_examples=example_count, derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
    )
    @given(_STRATEGIES[kind])
    def collect_value(value: Any) -> None:
        values.append(value)

    collect_value()
    return values


@contextmanager
def _allow_errors(*allowed: type[Exception], argument: object) -> Iterator[None]:
    try:
        yield
    except ContractViolation:
        raise
    except allowed:
        pass
    except Exception as error:
        raise ContractViolation(f"expected no {type(error).__name__}, but {argument!a:.2000} raises it") from error
