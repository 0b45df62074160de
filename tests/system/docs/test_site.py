from html.parser import HTMLParser
from importlib import import_module
from subprocess import CalledProcessError
from urllib.parse import unquote, urlsplit

import pytest

from docsite.build import ROOT, build_site, parse_navigation, stage_pages
from tests.support.browser import launch_chromium

pytestmark = pytest.mark.xdist_group("site")

MANUAL_PAGES = sorted(str(page.relative_to(ROOT / "docs")) for page in (ROOT / "docs").rglob("*.md"))


class HtmlPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.navigation_links, self.resources = set(), set(), set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.ids.add(attributes.get("id"))
        if url := attributes.get("href") or attributes.get("src"):
            (self.links if tag == "a" else self.resources).add(url)
            if "md-nav__link" in attributes.get("class", ""):
                self.navigation_links.add(url.removeprefix("./"))


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    return build_site(tmp_path_factory.mktemp("manual"))


@pytest.fixture(scope="module")
def html_pages(site_directory):
    # Only a web server uses 404.html, and its links are absolute.
    return {path: HtmlPage(path) for path in site_directory.rglob("*.html") if path.name != "404.html"}


def list_navigation_paths(entries):
    for entry in entries:
        [value] = entry.values()
        yield from list_navigation_paths(value) if isinstance(value, list) else [value]


def write_repository(root, index_text):
    (root / "docs").mkdir()
    (root / "docs" / "index.md").write_text(index_text)


def test_index_lists_every_page_once():
    navigation = parse_navigation((ROOT / "docs" / "index.md").read_text(encoding="utf-8"))
    assert [title for entry in navigation for title in entry] == ["Home", "Tutorial", "Guides", "Concepts", "Reference"]
    assert sorted(path for path in list_navigation_paths(navigation) if "repository/" not in path) == MANUAL_PAGES


def test_navigation_links_to_every_page(site_directory, html_pages):
    expected = {page.removesuffix(".md") + ".html" for page in MANUAL_PAGES}
    assert expected - html_pages[site_directory / "index.html"].navigation_links == set()


def test_links_and_anchors_resolve(html_pages):
    broken_links = []
    for path, page in html_pages.items():
        for link in page.links | page.resources:
            if not (url := urlsplit(link)).netloc:
                target = (path.parent / unquote(url.path)).resolve() if url.path else path
                if not target.is_file() or (url.fragment and unquote(url.fragment) not in html_pages[target].ids):
                    broken_links.append(f"{path.name}: {link}")
    assert broken_links == []


def test_no_page_loads_a_remote_resource(html_pages):
    assert {url for page in html_pages.values() for url in page.resources if urlsplit(url).netloc} == set()


@pytest.mark.parametrize(
    "module_name", ["sendledger", "sendledger.adapters", "sendledger.testkit", "sendledger.testkit.contract"]
)
def test_api_reference_has_every_public_name_and_method(site_directory, html_pages, module_name):
    module, expected = import_module(module_name), set()
    for name in module.__all__:
        expected.add(f"{module_name}.{name}")
        for base in getattr(getattr(module, name), "__mro__", ()):
            if base.__module__.startswith("sendledger"):
                members = [member for member, value in vars(base).items() if hasattr(value, "__get__")]
                expected |= {f"{module_name}.{name}.{member}" for member in members if not member.startswith("_")}
    internal = {name for name in expected if name.startswith("sendledger.Draft.")} - {"sendledger.Draft.id"}
    assert expected - html_pages[site_directory / "api" / f"{module_name}.html"].ids == internal


async def test_search_and_state_diagrams_work_offline(site_directory):
    async with launch_chromium() as browser:
        page = await browser.new_page(offline=True, reduced_motion="reduce")
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        await page.goto((site_directory / "state-machines.html").as_uri())
        await page.get_by_role("row", name="committing sent receipt_committed").wait_for()
        await page.locator(".md-search__button").click()
        await page.get_by_role("combobox").fill("pgbouncer")
        await page.locator("a[href*='#poolers']").first.click()
        await page.wait_for_url("**/production.html*")
    assert [url for url in requested_urls if not url.startswith(("file:", "data:"))] == []


def test_missing_anchor_fails_the_build(tmp_path, capfd):
    write_repository(tmp_path, "# Home\n\n[Section](index.md#missing)\n")
    with pytest.raises(CalledProcessError):
        build_site(tmp_path / "output", tmp_path)
    assert "anchor does not exist" in capfd.readouterr().err


def test_missing_file_fails_the_build(tmp_path):
    write_repository(tmp_path, "[Example](../missing.py)")
    with pytest.raises(FileNotFoundError, match=r"index\.md links to \.\./missing\.py"):
        stage_pages(tmp_path, tmp_path / "output")


def test_linked_directory_and_its_files_become_pages(tmp_path):
    write_repository(tmp_path, "[Files](../deploy) `handlers[0](event)`")
    (tmp_path / "deploy").mkdir()
    (tmp_path / "deploy" / "bot.py").write_text("handlers[0](event)\n")
    stage_pages(tmp_path, output_directory := tmp_path / "output")
    assert (output_directory / "index.md").read_text() == "[Files](repository/deploy.md) `handlers[0](event)`"
    assert "(deploy/bot-py.md)" in (output_directory / "repository" / "deploy.md").read_text()
    assert "py\nhandlers[0](event)\n" in (output_directory / "repository" / "deploy" / "bot-py.md").read_text()
