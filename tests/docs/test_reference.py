"""The reference pages say what the code does."""

import pytest

from scripts.manual.reference import PAGES, render


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_sections_are_current(page):
    assert page.read_text() == render(page), "run `make reference`"
