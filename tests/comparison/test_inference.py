"""The statistics, against other computations and in simulation."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks import calibration
from lerobot_like.comparison import inference
from lerobot_like.comparison.results import Score
from lerobot_like.evaluation.metrics import wilson_interval


def score(values, first_seed=0):
    return Score(float(np.mean(values)), dict(enumerate(map(float, values), first_seed)), None)


def successes(count, n=50, first_seed=0):
    return score([100] * count + [0] * (n - count), first_seed)


def assert_matches(result, expected):
    assert result.p_value == pytest.approx(expected.pvalue)
    assert result.ci95 == pytest.approx(tuple(expected.confidence_interval()))


def test_groups_are_compared_by_their_runs_means():
    first, second = [30, 36, 33], [20, 31, 22, 25]
    groups = [[successes(count) for count in counts] for counts in (first, second)]
    result = inference.difference(*groups, is_success=True, is_same_task=True)
    assert result.value == pytest.approx(17)
    assert_matches(result, stats.ttest_ind(2 * np.array(first), 2 * np.array(second), equal_var=False))
    assert inference.mean_interval(groups[0], True) == pytest.approx(stats.t.interval(0.95, 2, 66, 6 / 3**0.5))


def test_one_run_against_several_borrows_their_spread():
    result = inference.difference([successes(40)], [successes(count) for count in (20, 31, 22)], True, True)
    assert_matches(result, stats.ttest_ind([80], [40, 62, 44]))


def test_returns_are_paired_only_on_the_same_episodes_of_the_same_task():
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    assert_matches(inference.difference([score(first)], [score(second)], False, True), stats.ttest_rel(first, second))
    unpaired = stats.ttest_ind(first, second, equal_var=False)
    assert_matches(inference.difference([score(first)], [score(second, 100)], False, True), unpaired)
    assert_matches(inference.difference([score(first)], [score(second)], False, False), unpaired)


@given(*[st.integers(0, 15)] * 3)
def test_mcnemars_p_value_is_the_binomial_tail_of_the_episodes_that_differ(wins, losses, ties):
    first = score([100] * wins + [0] * losses + [100] * ties + [0])
    second = score([0] * wins + [100] * losses + [100] * ties + [0])
    result = inference.difference([first], [second], True, True)
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
    assert (result.test, result.p_value) == ("McNemar's exact test", pytest.approx(min(1, 2 * tail)))
    assert -100 <= result.ci95[0] <= result.value + 1e-9 and result.value - 1e-9 <= result.ci95[1] <= 100


def test_successes_on_other_seeds_get_fishers_test_and_newcombes_interval():
    result = inference.difference([successes(56, 70)], [successes(48, 80, first_seed=500)], True, True)
    chances = stats.hypergeom(150, 104, 70).pmf(np.arange(71))
    assert result.p_value == pytest.approx(chances[chances <= chances[56] * (1 + 1e-9)].sum())
    assert result.ci95 == pytest.approx((5.24, 33.39), abs=0.01)
    assert inference.mean_interval([successes(56, 70)], True) == pytest.approx(100 * np.array(wilson_interval(56, 70)))


def test_runs_with_equal_counts_are_not_taken_as_certain():
    perfect, nearly = [successes(50)] * 3, [successes(49)] * 3
    assert 85 < inference.mean_interval(perfect, True)[0] < 97
    assert inference.difference(perfect, nearly, True, True).p_value > 0.3
    assert inference.difference(perfect, [successes(0)] * 3, True, True).p_value < 0.001


def test_holm():
    assert inference.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.slow
def test_the_suggested_number_of_episodes_finds_the_difference_four_times_in_five():
    pilot = [score([100] * 8 + [0] * 4 + [0] * 38)], [score([0] * 8 + [100] * 4 + [0] * 38)]
    result = inference.difference(*pilot, True, True)
    n = inference.size_needed(result, result.value, n_pairs=1)
    draws = np.random.default_rng(0).multinomial(n, [0.16, 0.08, 0.76], size=300)
    power = np.mean([stats.binomtest(wins, wins + losses).pvalue < 0.05 for wins, losses, _ in draws])
    assert result.p_value > 0.05 and 0.7 < power < 0.92


@pytest.mark.slow
@pytest.mark.parametrize("name", calibration.DESIGNS)
def test_equal_policies_differ_about_one_time_in_twenty(name):
    significant, covers_difference, covers_mean = calibration.simulate(calibration.DESIGNS[name], 500, seed=1)
    assert 0.015 < significant < 0.08
    assert 0.92 < covers_difference < 0.99 and 0.9 < covers_mean < 0.99
