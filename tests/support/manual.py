"""The manual's code blocks, and the comparison of a command's output with what a page shows."""

import re
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.cluster import ROOT

DOCS = ROOT / "docs"
OMISSION = "..."

_NUMBER = r"\d+(?:[.,]\d+)*"
_DURATION = rf"{_NUMBER} ?(?:ms|s|min|h)\b(?: {_NUMBER} (?:s|min)\b)?"
# What differs from run to run: the pattern in the page, and the pattern that the output must match.
_VARIABLE_PARTS = [
    (re.escape(OMISSION), r".*"),
    (r"\s+", r"\s+"),
    (r"\d+(?::\d\d)+", r"\d+(?::\d\d)+"),
    (r"\d{4}-\d\d-\d\d", r"\d{4}-\d\d-\d\d"),
    (r"\b(?=[a-f]*\d)[0-9a-f]{6,}\b", r"[0-9a-f]+"),
    (_DURATION, _DURATION),
    (rf"{_NUMBER}%", rf"{_NUMBER}%"),
    (r"\d[\d.,]*\d", _NUMBER),
]
_VARIABLE_PART = re.compile("|".join(f"({shown})" for shown, _ in _VARIABLE_PARTS))


@dataclass(frozen=True)
class Block:
    heading: str
    line: int
    language: str
    title: str | None
    text: str

    @property
    def is_excerpt(self):
        """Whether the title names a file of this repository, which the block quotes."""
        return self.title is not None and "/" in self.title and (ROOT / self.title).is_file()

    @property
    def must_run(self):
        return self.language != "text" and not self.is_excerpt


def blocks_of(page):
    blocks, heading = [], ""
    tokens = MarkdownIt().parse(page.read_text())
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[index + 1].content
        elif token.type in ("fence", "code_block"):
            language, _, options = token.info.partition(" ")
            title = re.search(r'title="(.*?)"', options)
            blocks.append(
                Block(heading, token.map[0] + 1, language, title and title[1], token.content)
            )
    return blocks


def commands_of(transcript):
    """Split a `console` block into its commands, each with the output that is shown for it."""
    return re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", transcript)


def first_missing_line(shown, output):
    """The first line of `shown` that `output` lacks, in that order, or None.

    Times, durations, percentages, hashes and numbers of several digits may have other values.
    """
    remaining = iter(line.strip() for line in output.splitlines())
    for line in map(str.strip, shown.splitlines()):
        if line not in ("", OMISSION) and not any(map(_pattern_for(line).fullmatch, remaining)):
            return line
    return None


def _pattern_for(line):
    pattern, position = "", 0
    for part in _VARIABLE_PART.finditer(line):
        pattern += re.escape(line[position : part.start()]) + _VARIABLE_PARTS[part.lastindex - 1][1]
        position = part.end()
    return re.compile(pattern + re.escape(line[position:]))
