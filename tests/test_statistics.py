from itertools import combinations, product
from statistics import fmean

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttrl.statistics import diversity, guessing_at_k, paired, pass_at_k, vote_is_settled, wilson


def test_wilson_gives_the_exams_v_papers_interval():
    assert [round(100 * bound, 1) for bound in wilson(126, 200)] == [56.1, 69.4]


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_equals_enumeration(hits, data):
    k = data.draw(st.integers(1, len(hits)))
    assert pass_at_k(len(hits), sum(hits), k) == pytest.approx(fmean(map(any, combinations(hits, k))))


def test_k_above_the_pool_is_refused():
    with pytest.raises(ValueError):
        pass_at_k(4, 2, 5)


def test_the_guessing_line_equals_enumeration():
    assert guessing_at_k(4, 3) == pytest.approx(fmean(0 in guesses for guesses in product(range(4), repeat=3)))
    assert round(guessing_at_k(4, 9), 2) == 0.92


def test_mcnemar_is_exact():
    result = paired([False] * 8 + [True] * 12, [True] * 8 + [False] * 2 + [True] * 10)
    assert (result.fixed, result.broken, result.difference) == (8, 2, 0.3)
    assert result.p_value == pytest.approx(2 * (1 + 10 + 45) / 2**10)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_a_paired_interval_holds_its_estimate_and_mirrors(pairs):
    before, after = zip(*pairs, strict=True)
    forth, back = paired(before, after), paired(after, before)
    assert forth.difference == pytest.approx(fmean(after) - fmean(before))
    assert forth.interval[0] <= forth.difference <= forth.interval[1]
    assert forth.interval == pytest.approx((-back.interval[1], -back.interval[0])) and forth.p_value == back.p_value


def test_the_paired_interval_covers_the_truth_about_95_times_in_100():
    kinds = numpy.random.default_rng(0).choice(3, (400, 120), p=[0.10, 0.04, 0.86])
    intervals = [paired(list(row == 1), list(row == 0)).interval for row in kinds]
    assert 0.92 < fmean(low <= 0.06 <= high for low, high in intervals) < 0.99


def test_adaptive_consistency_stops_at_four_to_none():
    assert [vote_is_settled(*counts) for counts in ((3, 0), (4, 0), (5, 1), (6, 1))] == [False, True, False, True]


def test_diversity_runs_from_copies_to_strangers():
    assert diversity(["the petals are white and thin"] * 3) == pytest.approx(0)
    assert diversity(["the petals are white", "one big yellow head", "a stem with thorns"]) == pytest.approx(1)
