"""Stages the pages, which are written for GitHub, and runs Zensical on them."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAIN_CLASSES = ("Messages", "InboundMessage", "LiveMessage", "SendResult", "State", "Adapter", "Receiver", "Sandbox")
# Code is matched first, so that a link inside it is left unchanged.
CODE_OR_LINK = re.compile(r"(?s:(`+).*?\1)|(?<=\]\()(?P<path>[^():#\s]+)(?=[#)])")
NAVIGATION_ITEM = re.compile(r"^(?:(?P<level>##+) (?P<heading>.+)|[|-] \[(?P<title>.+?)\]\((?P<path>.+?)\))", re.M)
STATE_DIAGRAM = re.compile(r"^```mermaid\nstateDiagram-v2\n(.*?)^```", re.M | re.S)
TRANSITION = re.compile(r"(\S+) --> (\w+|\[\*\])(?:: (.+))?")


def build_site(output_directory: Path, root: Path = ROOT) -> Path:
    """Build `root`/docs and return the site's directory. Any warning raises `CalledProcessError`."""
    pages_directory = output_directory / "docs"
    for name in ("docs", ".cache"):
        shutil.rmtree(output_directory / name, ignore_errors=True)
    shutil.copytree(ROOT / "docsite" / "assets", pages_directory / "assets")
    stage_pages(root, pages_directory)
    navigation = format_toml(parse_navigation((root / "docs" / "index.md").read_text(encoding="utf-8")))
    config = (ROOT / "docsite" / "zensical.toml").read_text(encoding="utf-8")
    config_path = output_directory / "zensical.toml"
    config_path.write_text(config.replace("[project]\n", f"[project]\nnav = {navigation}\n"), encoding="utf-8")
    # mkdocstrings formats signatures with the ruff on the PATH.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    command = [sys.executable, "-m", "zensical", "build", "--strict", "--config-file", config_path]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PATH": search_path})
    return output_directory / "site"


def stage_pages(root: Path, pages_directory: Path) -> None:
    """Write every page of `root`/docs, and a page for each file or directory of `root` that is linked from one."""
    pending = sorted((root / "docs").rglob("*.md"))
    seen = set(pending)

    def rewrite_link(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = Path(os.path.normpath(source.parent / match["path"]))
        if not (target.exists() and target.is_relative_to(root)):
            raise FileNotFoundError(f"{source} links to {match['path']}, which is not in {root}")
        if (target / "README.md").exists():
            target /= "README.md"
        if target not in seen:
            seen.add(target)
            pending.append(target)
        return os.path.relpath(get_staged_path(target, root), get_staged_path(source, root).parent)

    while pending:
        source = pending.pop()
        destination = pages_directory / get_staged_path(source, root)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if destination.suffix == ".md":
            destination.write_text(CODE_OR_LINK.sub(rewrite_link, render_page(source, root)), encoding="utf-8")
        else:
            shutil.copyfile(source, destination)


def get_staged_path(source: Path, root: Path) -> Path:
    """Return the path of `source` relative to the staged pages."""
    is_in_manual = source.is_relative_to(root / "docs")
    path = source.relative_to(root / "docs") if is_in_manual else "repository" / source.relative_to(root)
    if path.suffix in {".md", ".png", ".svg"}:
        return path
    # Zensical ignores hidden files.
    return Path(*(part.replace(".", "-") for part in path.parts)).with_suffix(".md")


def render_page(source: Path, root: Path) -> str:
    """Return the Markdown for a page, a source file or a directory."""
    title = f"# `{source.relative_to(root)}`\n\n"
    if source.is_dir():
        entries = sorted(entry.name for entry in source.iterdir() if entry.name != "__pycache__")
        return title + "".join(f"- [`{name}`]({source.name}/{name})\n" for name in entries)
    text = source.read_text(encoding="utf-8")
    if source.suffix != ".md":
        return f"---\nsearch:\n  exclude: true\n---\n{title}``````{source.suffix[1:]}\n{text.rstrip()}\n``````\n"
    if source.parent == root / "docs" / "api":
        return text + render_api_directives(source.stem)
    return STATE_DIAGRAM.sub(render_transition_table, text)


def render_api_directives(module_name: str) -> str:
    """Return a mkdocstrings directive for each name in the module's `__all__`: main classes first, errors last."""
    module = import_module(module_name)

    def is_error(name: str) -> bool:
        return isinstance(value := getattr(module, name), type) and issubclass(value, Exception)

    def get_sort_key(name: str) -> tuple[int, bool, str]:
        rank = MAIN_CLASSES.index(name) if name in MAIN_CLASSES else len(MAIN_CLASSES)
        return rank, is_error(name), name.lower()

    # The bases of other classes are mostly internal, and their members are listed as inherited.
    return "".join(
        f"\n::: {module_name}.{name}\n    options:\n      show_bases: {is_error(name)}\n"
        for name in sorted(module.__all__, key=get_sort_key)
    )


def render_transition_table(diagram: re.Match[str]) -> str:
    """Return a Mermaid state diagram as a table, because the theme would load Mermaid from a CDN."""
    rows = [
        f"| {source.replace('[*]', '(start)')} | {target.replace('[*]', '(end)')} | {events} |"
        for source, target, events in sorted(TRANSITION.findall(diagram[1]), key=lambda row: diagram[1].find(row[0]))
    ]
    return "\n".join(["| From | To | Events |", "|---|---|---|", *rows])


def parse_navigation(index_text: str) -> list[dict]:
    """Return a section for each heading of the index, with the pages that begin its table rows and list items."""
    navigation: list[dict] = [{"Home": "index.md"}]
    open_sections = [navigation]
    for item in NAVIGATION_ITEM.finditer(index_text):
        if item["heading"]:
            del open_sections[len(item["level"]) - 1 :]
            open_sections[-1].append({item["heading"]: (entries := [])})
            open_sections.append(entries)
        else:
            path = get_staged_path((ROOT / "docs" / item["path"].partition("#")[0]).resolve(), ROOT)
            open_sections[-1].append({item["title"].replace("`", ""): str(path)})
    return navigation


def format_toml(value: list | dict | str) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{format_toml(key)} = {format_toml(item)}' for key, item in value.items())}}}"
    return json.dumps(value, ensure_ascii=False)
