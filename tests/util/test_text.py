import pytest

from elastic_agent.reporting.report import account_lines
from rendezvous.util.text import duration, percent
from tests.support.formats import DURATIONS, PERCENTAGES


def test_a_duration_has_two_units_where_one_would_mislead():
    assert {seconds: duration(seconds) for seconds in DURATIONS} == DURATIONS


def test_a_percentage_is_never_rounded_to_all_or_nothing():
    assert {share: percent(share) for share in PERCENTAGES} == PERCENTAGES


@pytest.mark.parametrize(
    ("training", "waiting", "headline"),
    [
        (20.4, 152.6, "goodput 11.8%: 2 min 33 s of 2 min 53 s lost"),
        (86_400, 3, "goodput >99.9%: 3 s of 24 h lost"),
        (2, 7200, "goodput <0.1%: nearly all of 2 h lost"),
        (0, 75, "goodput 0.0%: 1 min 15 s of 1 min 15 s lost"),
        (75, 0, "goodput 100.0%: 0 s of 1 min 15 s lost"),
    ],
)
def test_the_goodput_agrees_with_the_times_beside_it(training, waiting, headline):
    seconds = {"training": training, "waiting": waiting}
    first, *rows = account_lines(seconds, may_hide_repeats=False)
    assert first == headline
    assert len({len(row) for row in rows}) == 1
