"""What holds for every page. `make docs` checks the links of the site, and these the Markdown's."""

import re

import pytest

from tests.support.cluster import ROOT
from tests.support.manual import DOCS, OMISSION, blocks_of

PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
GUIDES = [page for page in PAGES if page.parent.name in ("tutorial", "how-to")]


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_of(page):
    links = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text())
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{name_of(target)}#{anchor}"


def test_the_table_of_contents_has_every_page():
    contents = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links_of(contents)} == {contents}


def test_a_test_follows_every_guide_that_has_code():
    """A `Reader` in turn fails its test if it leaves out one of the page's code blocks."""
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    followed = set(re.findall(r'Reader\(\s*[\w.]+,\s*"(\S+\.md)"', tests))
    with_code = [page for page in GUIDES if any(block.must_run for block in blocks_of(page))]
    assert {str(page.relative_to(DOCS)) for page in with_code} - followed == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_code_block_has_a_language_and_every_excerpt_is_in_its_file(page):
    for block in blocks_of(page):
        assert block.language, f"line {block.line}"
        if block.is_excerpt:
            remaining = map(str.strip, (ROOT / block.title).read_text().splitlines())
            for line in map(str.strip, block.text.splitlines()):
                assert line in ("", OMISSION) or line in remaining, f"{block.title} lacks {line!r}"


def test_the_product_points_only_to_pages_that_exist():
    folders = ("elastic_agent", "rendezvous", "configs", "examples", "benchmarks")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    mentioned = {
        page.decode()
        for path in files
        if path.suffix != ".pyc"
        for page in re.findall(rb"docs/[\w/-]+\.md", path.read_bytes())
    }
    assert mentioned
    assert [page for page in mentioned if not (ROOT / page).exists()] == []


def test_each_step_of_the_architecture_starts_from_a_name_that_its_file_defines():
    page = DOCS / "internals" / "architecture.md"
    steps = re.findall(r"\]\((\S+\.py)\) \| [^`\n]*`(?:\w+\.)?(\w+)`", page.read_text())
    assert len(steps) > 20
    for path, name in steps:
        assert re.search(rf"(def|class) {name}\b", (page.parent / path).read_text()), (path, name)
