"""The parts of `docs/reference` that come from the code. `make reference` writes them.

Each module here belongs to the page of the same name, with hyphens for underscores. The module's
function `sections` returns the Markdown for each `<!-- name -->` section of that page.
"""

import importlib
import pkgutil
from pathlib import Path

from scripts.manual.markdown import replace_section

FOLDER = Path(__file__).parents[3] / "docs" / "reference"
PAGES = {
    FOLDER / f"{module.name.replace('_', '-')}.md": module.name
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
}


def render(page: Path) -> str:
    """Return the page's text, with its generated sections brought up to date."""
    text = page.read_text()
    for name, content in importlib.import_module(f"{__name__}.{PAGES[page]}").sections().items():
        text = replace_section(text, name, content)
    return text
