"""The console loses nothing but the frames of a traceback that it has shown."""

from itertools import pairwise
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from elastic_agent.workers.tracebacks import OnceOutlet, Tracebacks
from tests.support.outputs import ranked, traceback
from tests.support.seeded import seeded

TYPO, OTHER = traceback("NameError: modle"), traceback("NameError: lr")
MIXED = f"loading\r50%\n{TYPO}\n  indented\n{ranked(OTHER)}usage: of memory\n  is high"


def console(*streams, is_on=lambda: True):
    """Each stream is a list of the pieces in which it comes."""
    written, tracebacks = [], Tracebacks()
    for pieces in streams:
        outlet = OnceOutlet(SimpleNamespace(write=written.append), b"", tracebacks, is_on)
        for piece in pieces:
            outlet.write(piece.encode())
        outlet.finish()
    return b"".join(written).decode()


def test_only_a_repeat_is_cut_whatever_its_rank():
    shown = console([TYPO], [ranked(TYPO), "50%|"], [OTHER], [TYPO[:60]], [TYPO[:60] + "?"])
    assert shown == f"{TYPO}(as above) [rank3]: NameError: modle\n50%|{OTHER}{TYPO[:60]}?"


def test_nothing_is_cut_once_the_job_trains():
    assert console([TYPO], [TYPO], is_on=lambda: False) == TYPO * 2


@seeded
@given(st.lists(st.integers(0, len(MIXED))))
def test_output_without_a_repeat_is_unchanged_however_it_is_split(cuts):
    bounds = sorted([0, *cuts, len(MIXED)])
    assert console([MIXED[start:end] for start, end in pairwise(bounds)]) == MIXED
