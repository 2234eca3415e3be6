"""Helpers for the parts of a page that a program writes."""

import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).split()) for cell in cells) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def replace_section(page: str, name: str, content: str) -> str:
    """Put `content` between the lines `<!-- name -->` and `<!-- end -->`."""
    section = re.compile(rf"<!-- {re.escape(name)} -->\n.*?<!-- end -->", re.DOTALL)
    if not section.search(page):
        raise ValueError(f"the page has no section `<!-- {name} -->`, closed by `<!-- end -->`")
    # Without the blank lines, MkDocs would take a table and the comments for one paragraph.
    return section.sub(lambda _: f"<!-- {name} -->\n\n{content.strip()}\n\n<!-- end -->", page)
