from tests.system.docs.generated import SECTION, SOURCES, regenerated
from tests.system.docs.pages import PAGES, get_page_name


def test_generated_sections_are_present_and_current():
    texts = {get_page_name(page): page.read_text(encoding="utf-8") for page in PAGES}
    assert {match[2] for text in texts.values() for match in SECTION.finditer(text)} == set(SOURCES)
    assert [name for name, text in texts.items() if regenerated(text) != text] == [], "run `make docs`"
