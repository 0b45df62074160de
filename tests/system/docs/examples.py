"""Runs a page's examples, in the working directory.

- Its `python` blocks run in order, share a namespace and an event loop, and may use `await` at the top level.
- `expression  # -> literal` checks a value, and `print(...)  # -> text` checks what is printed.
- A `toml` block becomes the `sendledger.toml` of the blocks after it.
"""

import ast
import asyncio
import inspect
import io
import tokenize
from pathlib import Path

from tests.system.docs.pages import list_code_blocks

EXPECTATION_PREFIX = "# -> "


def run_examples(page):
    namespace = {"__name__": "__main__", "_assert_equal": _assert_equal, "_capture_print": _capture_print}
    with asyncio.Runner() as runner:
        for block in list_code_blocks(page):
            if block.language == "toml":
                Path("sendledger.toml").write_text(block.source, encoding="utf-8")
            elif block.language == "python":
                # A block without `await` runs outside the loop, so that it can call `asyncio.run`.
                result = eval(_compile_example(block.source, str(page)), namespace)
                if inspect.iscoroutine(result):
                    runner.run(result)


def _compile_example(source, filename):
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    expectations = {
        token.start[0]: token.string.removeprefix(EXPECTATION_PREFIX)
        for token in tokens
        if token.string.startswith(EXPECTATION_PREFIX)
    }
    tree = ast.parse(source, filename)
    for statement in [node for node in ast.walk(tree) if isinstance(node, ast.Expr)]:
        if (expectation := expectations.pop(statement.end_lineno, None)) is not None:
            statement.value = ast.copy_location(_wrap_in_assertion(statement.value, expectation), statement)
    assert not expectations, f"{filename}: the expectations on lines {sorted(expectations)} follow no expression"
    return compile(ast.fix_missing_locations(tree), filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def _wrap_in_assertion(expression, expectation):
    match expression:
        case ast.Call(func=ast.Name(id="print") as function):
            function.id, expected = "_capture_print", expectation
        case _:
            expected = ast.literal_eval(expectation)
    return ast.Call(
        ast.Name("_assert_equal", ast.Load()), [expression, ast.parse(repr(expected), mode="eval").body], []
    )


def _capture_print(*values, **options):
    print(*values, **options, file=(output := io.StringIO()))
    return output.getvalue().strip()


def _assert_equal(actual, expected):
    assert actual == expected, f"the page expects {expected!r}, got {actual!r}"
