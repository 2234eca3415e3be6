"""MkDocs hooks for the links that leave `docs/`, such as those to an example or the changelog.

Such links work as they are where the Markdown is read in the repository. For the site, each file
that they lead to becomes a page of its own.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
FOLDER = "repository"

_LINK_TARGET = re.compile(r"(?<=\]\()[^):#\s]+(?=[#)])")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml", ".json": "json", ".sbatch": "bash"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    unread = [DOCS / file.src_uri for file in files.documentation_pages()]
    while unread:
        page = unread.pop()
        for target in _LINK_TARGET.findall(page.read_text()):
            path = (page.parent / target).resolve()
            if not path.is_file() or path.is_relative_to(DOCS) or _address(path) in files.src_uris:
                continue
            content, inclusion = _as_page(path), InclusionLevel.NOT_IN_NAV
            files.append(
                File.generated(config, _address(path), content=content, inclusion=inclusion)
            )
            if path.suffix == ".md":
                unread.append(path)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    address = Path(page.file.src_uri)
    if address.is_relative_to(FOLDER):
        source = ROOT / address.relative_to(FOLDER)
        if not source.is_file():  # The page shows source code, in which nothing is a link.
            page.meta["search"] = {"exclude": True}
            return markdown
    else:
        source = DOCS / address

    def redirect(target: re.Match[str]) -> str:
        path = (source.parent / target[0]).resolve()
        # MkDocs reports a link to a file that does not exist.
        return os.path.relpath(_address(path), address.parent) if path.is_file() else target[0]

    return _LINK_TARGET.sub(redirect, markdown)


def _address(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"{FOLDER}/{path.relative_to(ROOT)}{'' if path.suffix == '.md' else '.md'}"


def _as_page(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    language = _LANGUAGES.get(path.suffix, "text")
    return f"# `{path.relative_to(ROOT)}`\n\n````{language}\n{path.read_text()}````\n"
