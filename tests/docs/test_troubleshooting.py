"""The messages that the troubleshooting pages quote, against the strings in the source."""

import ast
import functools
import inspect
import re

import pytest

from rendezvous.core import ranking, seating
from tests.support.cluster import ROOT
from tests.support.manual import DOCS, OMISSION

pytestmark = pytest.mark.docs

FROM_TORCH_OR_NCCL = {
    "unrecognized arguments: --agent",
    "Duplicate GPU detected",
    "DataLoader worker ... is killed by signal: Terminated",
}


def quoted_in(page):
    """The code spans with which the rows of a page's tables begin."""
    return re.findall(r"(?m)^\| `(.*?)`", (DOCS / "how-to" / page).read_text())


def strings_in(source):
    """The strings other than docstrings, with `{}` for each field, and the names of the classes."""
    pending = [ast.parse(source)]
    while pending:
        match node := pending.pop():
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Constant(value=str(text)) | ast.ClassDef(name=text):
                yield text
            case ast.JoinedStr(values=parts):
                yield "".join(p.value if isinstance(p, ast.Constant) else "{}" for p in parts)
                pending += [part for part in parts if not isinstance(part, ast.Constant)]
                continue
        pending += ast.iter_child_nodes(node)


@functools.cache
def product_strings():
    files = [*ROOT.glob("elastic_agent/**/*.py"), *ROOT.glob("rendezvous/**/*.py")]
    return [text for path in files for text in strings_in(path.read_text())]


def pattern_for(message):
    return re.compile(".*".join(map(re.escape, message.split(OMISSION))))


@pytest.mark.parametrize("page", ["troubleshooting.md", "why-did-it-restart.md"])
def test_every_quoted_message_is_in_the_source(page):
    messages = set(quoted_in(page)) - FROM_TORCH_OR_NCCL
    assert messages
    assert {m for m in messages if not any(map(pattern_for(m).search, product_strings()))} == set()


def test_every_reason_why_a_spare_has_no_seat_is_explained():
    functions = (seating.why_no_seat, ranking.rank, ranking._why_it_does_not_fit)
    strings = {text for one in functions for text in strings_in(inspect.getsource(one))}
    endings = {"soon after it got a seat", "before any training"}
    reasons = {text for text in strings - endings if " " in text}
    patterns = [pattern_for(message) for message in quoted_in("why-did-it-restart.md")]
    assert reasons
    assert {r for r in reasons if not any(p.fullmatch(r) for p in patterns)} == set()
