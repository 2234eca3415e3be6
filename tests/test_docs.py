"""The docs' links lead somewhere, and the architecture page names code that exists."""

import re

import pytest

from tests.support.cluster import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), anchor


def test_each_step_of_the_architecture_starts_from_a_name_that_its_file_defines():
    page = ROOT / "docs" / "architecture.md"
    steps = re.findall(r"\]\((\S+\.py)\) \| [^`\n]*`(?:\w+\.)?(\w+)`", page.read_text())
    assert len(steps) > 20
    for path, name in steps:
        assert re.search(rf"(def|class) {name}\b", (page.parent / path).read_text()), (path, name)
