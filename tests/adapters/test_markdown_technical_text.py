"""Technical text keeps every character, while ordinary Markdown is still parsed."""

import html
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sendledger import escape
from sendledger.adapters.markdown import MARKDOWN, PLAIN, close_partial_markdown
from tests.adapters.test_markdown import render_texts
from tests.adapters.test_markdown_properties import extract_markdown_text, property_settings

INLINE_TEXTS = r"""
__init__ and __repr__
shop/__init__.py, obj.__class__.__name__ and __pycache__/
if __name__ == "__main__":
__FILE__, __init_subclass__ and __dirname
snake_case_name, _private and _other
obj._private_ or _a_b_ or _hook_()
dir/_build_/x and _x_.y
for _, _ in f(_, _)
*args, **kwargs
f(*args, **kwargs) and g(*args, **kwargs)
f(**options) or g(**options)
char *p = *q; int **a, **b
(char*)a + (int*)b, (*p)(*q)
SELECT COUNT(*), SUM(a*b) FROM t WHERE n LIKE '_a%' OR n LIKE '%_b_%'
handlers[0](event) and table[key](self.value)
List<String> and Map<K, List<V>>
C:\Users\_x\*.txt
C:\*.txt and .\_build\*.obj and ..\.git
C:\Program Files (x86)\_app
%APPDATA%\.config
\\server\share\$data and \\server
"C:\\Users\\x"
HKLM\Software\{1234}\#a
~/a ~/b and ~/c~/d
HEAD~1..HEAD~2, ~5 to 10~ and 3~5 or 7~9
src/*/tests/*.py
*.pyc,*.log
**/*.py and **/*.js
**/node_modules/** and src/**/a/**/b
"a/**","b/**"
*.* and *.{js,ts} and *foo*.txt
find . -name '*test*'
*_test* or *test_* or *log-*
a.*.b.*.c and *.example.com, *.example.org
*/5 * * * * and */10 * * * *
0 */2 * * 1-5
/* a */ b /*c*/
^\d+\.\d+$
^foo\.bar$ and .*\.py
\[(\w+)\]\s*\(.*\)
.*foo.* and foo.*bar.*baz
[a-z]+\.[a-z]*_[0-9]*
[0-9](a|b) and (?:a|b)\.c
s/\./_/g
2*3*4, a*b*c and width*height*depth
x**2 + y**2 and a**b + c**d
(a+b)*(c+d)*(e+f)
a || b && c || d
$a_1 * b_1$ and $x^*$, $y^*$
$\{a\}_{i} + \{b\}_{j}$ and $||x||$
\(a_i + b_i\) and \(x\) and \[ x \]
\frac{a}{b} \\ \sum_{i} {a}_{i} + b_{j}
https://e.com/?a=1&copy;=2&amp;b=3
https://e.com/_a_/*b*/~c~
¯\_(ツ)_/¯
""".strip().splitlines()
BLOCK_TEXTS = [
    "Schedule:\n* * * * *\nEach minute.",
    "* * * * * /bin/job\n* 5 * * MON job",
    "+ added\n- removed",
    "- removed\n+ added\n  kept",
    "--- a/f.py\n+++ b/f.py\n@@ -1,2 +1,2 @@\n # kept\n-    a = 1\n-\n+    a = 2",
    "@@ -1 +0,0 @@\n- removed",
    "/**\n * Comment.\n */",
    ">= 3.12",
    ">>> x = 1\n>>> x\n1",
    ">5 ms\n>&2 echo",
    "#123\n#!/bin/sh\n#include <a.h>",
    "def f():\n    if a:\n\treturn 1",
    "def f():\n    a = 1\n\n    return a",
    "Usage:\n\n  tool run\n  tool stop",
    "curl \\\n  -H a \\\n  b",
    "C:\\dir\\\nnext",
    "Regards\n--\nAda",
    "a + b\n~~^~~\n~~~^^\nTypeError",
    "$$\na_1 *b*\n- c \\\\\n= d\n$$",
    "\\[\n\\{a\\}\n\\]",
]


@pytest.mark.parametrize("text", INLINE_TEXTS + BLOCK_TEXTS)
def test_technical_text_is_unchanged(text):
    assert render_texts(text) == [html.escape(text, quote=False)]
    [markup] = render_texts(text, MARKDOWN)
    assert "".join(extract_markdown_text(markup).split()) == "".join(text.split())


@pytest.mark.parametrize("text", INLINE_TEXTS)
def test_technical_text_is_unchanged_inside_other_elements(text):
    expected = html.escape(text, quote=False)
    assert render_texts(f"- *a* {text} **b**") == [f"• <i>a</i> {expected} <b>b</b>"]
    assert render_texts(f"`{text}`") == [f"<code>{expected}</code>"]
    if "|" not in text:
        assert render_texts(f"| a |\n|---|\n| {text} |", PLAIN)[0].splitlines()[-1] == text


@pytest.mark.parametrize("text", BLOCK_TEXTS)
def test_code_block_is_unchanged(text):
    assert render_texts(f"```\n{text}\n```", PLAIN) == [text]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("_a_ _b c_ __d e__ __Note__ ___f___", "<i>a</i> <i>b c</i> <b>d e</b> <b>Note</b> <i><b>f</b></i>"),
        ("*a*/*b* **c**/**d**/**e**", "<i>a</i>/<i>b</i> <b>c</b>/<b>d</b>/<b>e</b>"),
        ("(*a*), *b.* *...c* ~d~ un**believ**able", "(<i>a</i>), <i>b.</i> <i>...c</i> <s>d</s> un<b>believ</b>able"),
        ("**/start** **src/** **.env**", "<b>/start</b> <b>src/</b> <b>.env</b>"),
        ("**Exclude *.pyc** **2*3** **__init__**", "<b>Exclude *.pyc</b> <b>2*3</b> <b>__init__</b>"),
        ("**f(*args, **kwargs)** **C:\\dir\\**", "<b>f(*args, **kwargs)</b> <b>C:\\dir\\</b>"),
        ("$5 is **low**, $6 is *high* in US$.", "$5 is <b>low</b>, $6 is <i>high</i> in US$."),
        ("\\*a\\* b\\_c \\[1\\] item\\(s\\) C\\:\\\\d &lt;", "*a* b_c [1] item(s) C:\\d &lt;"),
        ("**系统：**Linux **价格：**100元 a**「b」**c", "<b>系统：</b>Linux <b>价格：</b>100元 a<b>「b」</b>c"),
        ("*注意：*这是~~旧的。~~新的", "<i>注意：</i>这是<s>旧的。</s>新的"),
        ("- a\n+1 555\n\n* * *", "• a\n  +1 555\n\n———"),
        ("- >= 3\n- * * * * *", "• &gt;= 3\n• * * * * *"),
        ("> a\n>   b\n>c", "<blockquote>a\n  b\nc</blockquote>"),
        ("1. a\n   b\n     c", "1. a\n   b\n     c"),
        ("-\n  a\n\n~~\\.b~~", "• a\n\n<s>.b</s>"),
        ("- **a**\n+ b\\.", "- <b>a</b>\n+ b."),
        ("|a|b|\n|-|-|\n|`c|d`|~e|", "<pre>a   | b\n----+---\nc|d | ~e</pre>"),
    ],
)
def test_ordinary_markdown_is_parsed(text, expected):
    assert render_texts(text) == [expected]


FRAGMENTS = [*"\\()[]$*_^./:|~+-a1 \n", "C:", "\\d", "__a__", "&amp;", "https://e.com/", "**"]
values = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map(lambda fragments: "".join(fragments).strip() or "a")


@property_settings
@given(values, values)
def test_escaped_values_do_not_interact(first, second):
    text = f"**{escape(first)}** x = *y* *{escape(second)}*"
    assert render_texts(text) == [f"<b>{html.escape(first)}</b> x = <i>y</i> <i>{html.escape(second)}</i>"]


def test_literal_backslash_does_not_enable_an_escaped_mention():
    assert render_texts("\\d" + escape("@ada")) == ["\\d\\@\u200bada"]


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [("rm *.pyc now", "rm *.pyc now"), ("a ||b", "a ||b||"), ("a ||b|", "a ||b||"), ("a || b", "a || b")],
)
def test_preview_closes_spoilers_but_not_globs(prefix, expected):
    assert close_partial_markdown(prefix) == expected


def test_table_with_mostly_missing_cells_is_sent_as_text():
    text = "|a" * 1250 + "|\n" + "|-" * 1250 + "|\n" + "|1|\n" * 1248
    assert "".join(render_texts(text)).replace("\n", "") == text.replace("\n", "")


@pytest.mark.parametrize(
    "text",
    ["- " * 20_000 + "x", "- > " * 10_000 + "x", f"|{'a' * 40}" * 50 + "\n" + "|-" * 50 + ("\n" + "|1" * 50) * 400],
    ids=["lists", "lists-and-quotes", "padding"],
)
def test_output_size_is_proportional_to_the_input(text):
    assert sum(map(len, render_texts(text, PLAIN))) < 3 * len(text)


@pytest.mark.parametrize(
    "value",
    [r"CORP\ada", r"C:\Program Files\app", r"\\nas\share", r"\n", r"a \ b", r"(C:\x)", "[x]", "dir\\", r"¯\_(ツ)_/¯"],
)
@pytest.mark.parametrize(("template", "expected"), [("{}", "{}"), ("Hi **{}**, ok", "Hi <b>{}</b>, ok")])
def test_commonmark_escaping_of_every_punctuation_character_is_parsed(value, template, expected):
    """Format 1 ledgers have texts that were escaped in this way."""
    escaped = "".join(f"\\{character}" if character in string.punctuation else character for character in value)
    assert render_texts(template.format(escaped)) == [expected.format(value)]
