"""Intervals and tests. Where a group has several runs, the run is the unit: its episodes share one policy."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats

from lerobot_like.comparison.results import Score

ALPHA = 0.05
POWER = 0.8
Interval = tuple[float, float]
_Z = statistics.NormalDist().inv_cdf


class Difference(NamedTuple):
    """The first side minus the second. With too little data for a test, only `value` is known."""

    value: float
    ci95: Interval | None = None
    p_value: float | None = None
    test: str = "none"
    unit: str = ""  # What a larger experiment needs more of: "episode" or "seed".
    variance: float = 0.0  # Of the difference, if each side had one unit.
    size: int = 0  # The units on the smaller side.


class _Sample(NamedTuple):
    mean: float
    variance: float
    size: int


def mean_interval(scores: Sequence[Score], is_success: bool) -> Interval | None:
    """Return Student's interval over the runs. One run has only its episodes, and for success gets Wilson's."""
    if len(scores) == 1 and is_success:
        return _wilson(scores[0])
    sample = _over_runs(scores, is_success) if len(scores) > 1 else _over_episodes(scores[0])
    if sample.size < 2:
        return None
    half_width = float(stats.t.ppf(1 - ALPHA / 2, sample.size - 1)) * math.sqrt(sample.variance / sample.size)
    low, high = sample.mean - half_width, sample.mean + half_width
    return (max(0.0, low), min(100.0, high)) if is_success else (low, high)


def difference(first: Sequence[Score], second: Sequence[Score], is_success: bool, is_same_task: bool) -> Difference:
    if len(first) > 1 or len(second) > 1:
        result = _between_runs(_over_runs(first, is_success), _over_runs(second, is_success))
    else:
        result = _between_evaluations(first[0], second[0], is_success, is_same_task)
    if is_success and result.ci95:
        return result._replace(ci95=(max(-100.0, result.ci95[0]), min(100.0, result.ci95[1])))
    return result


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm's (1979) adjusted p-values, which bound the chance of any false finding among them."""
    adjusted, largest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = adjusted[index] = max(largest, min(1.0, (len(p_values) - rank) * p_values[index]))
    return adjusted


def size_needed(result: Difference, gap: float, n_pairs: int) -> int:
    """Return about how many units each side needs to show a true `gap` with 80% power. It exceeds those at hand."""
    z_alpha = _Z(1 - ALPHA / 2 / n_pairs)
    size = (z_alpha + _Z(POWER)) ** 2 * result.variance / gap**2 + z_alpha**2 / 4  # The last term is Guenther's, for t.
    return max(math.ceil(size), result.size + 1)


def _between_runs(first: _Sample, second: _Sample) -> Difference:
    if min(first.size, second.size) > 1:
        return _welch(first, second, "Welch's t-test over runs", "seed")
    # One run has no spread of its own, so it borrows the other side's (Crawford and Howell, 1998).
    several = max(first, second, key=lambda sample: sample.size)
    squared_error = several.variance * (1 + 1 / several.size)
    result = _t_test(first.mean - second.mean, squared_error, several.size - 1)
    return result._replace(test="Student's t-test over runs", unit="seed", variance=2 * several.variance, size=1)


def _between_evaluations(first: Score, second: Score, is_success: bool, is_same_task: bool) -> Difference:
    is_paired = is_same_task and first.episodes.keys() == second.episodes.keys()
    if is_success:
        return _mcnemar(first, second) if is_paired else _fisher(first, second)
    if min(len(first.episodes), len(second.episodes)) < 2:
        return Difference(first.mean - second.mean)
    if not is_paired:
        return _welch(_over_episodes(first), _over_episodes(second), "Welch's t-test over episodes", "episode")
    gaps = [value - second.episodes[episode] for episode, value in first.episodes.items()]
    variance = statistics.variance(gaps)
    result = _t_test(first.mean - second.mean, variance / len(gaps), len(gaps) - 1)
    return result._replace(test="paired t-test over episodes", unit="episode", variance=variance, size=len(gaps))


def _mcnemar(first: Score, second: Score) -> Difference:
    """Only the episodes with different outcomes count. The interval is Bonett and Price's (2012)."""
    gaps = [value - second.episodes[episode] for episode, value in first.episodes.items()]
    wins, losses, n = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps), len(gaps)
    p_value = float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    centre = 100 * (wins - losses) / (n + 2)
    variance = 100**2 * (wins + losses + 2) / (n + 2) - centre**2
    half_width = _Z(1 - ALPHA / 2) * math.sqrt(variance / (n + 2))
    interval = centre - half_width, centre + half_width
    return Difference(first.mean - second.mean, interval, p_value, "McNemar's exact test", "episode", variance, n)


def _fisher(first: Score, second: Score) -> Difference:
    """The interval is Newcombe's (1998), from the two Wilson intervals."""
    table = [[_successes(score), len(score.episodes) - _successes(score)] for score in (first, second)]
    (first_low, first_high), (second_low, second_high) = _wilson(first), _wilson(second)
    value = first.mean - second.mean
    low = value - math.hypot(first.mean - first_low, second_high - second.mean)
    high = value + math.hypot(first_high - first.mean, second.mean - second_low)
    variance = _success_variance(first) + _success_variance(second)
    p_value, size = float(stats.fisher_exact(table).pvalue), min(map(sum, table))
    return Difference(value, (low, high), p_value, "Fisher's exact test", "episode", variance, size)


def _welch(first: _Sample, second: _Sample, test: str, unit: str) -> Difference:
    errors = [sample.variance / sample.size for sample in (first, second)]
    inverse = sum(error**2 / (sample.size - 1) for error, sample in zip(errors, (first, second), strict=True))
    result = _t_test(first.mean - second.mean, sum(errors), sum(errors) ** 2 / inverse if inverse else 1)
    variance = first.variance + second.variance
    return result._replace(test=test, unit=unit, variance=variance, size=min(first.size, second.size))


def _t_test(value: float, squared_error: float, degrees_of_freedom: float) -> Difference:
    if not squared_error:
        return Difference(value, (value, value), 0.0 if value else 1.0)
    error = math.sqrt(squared_error)
    half_width = float(stats.t.ppf(1 - ALPHA / 2, degrees_of_freedom)) * error
    p_value = 2 * float(stats.t.sf(abs(value) / error, degrees_of_freedom))
    return Difference(value, (value - half_width, value + half_width), p_value)


def _over_runs(scores: Sequence[Score], is_success: bool) -> _Sample:
    """Runs that all count the same number of successes still have the spread that comes from their episodes."""
    means = [score.mean for score in scores]
    variance = statistics.variance(means) if len(means) > 1 else 0.0
    if is_success and not variance:
        variance = _success_variance(scores[0]) / len(scores[0].episodes)
    return _Sample(statistics.fmean(means), variance, len(means))


def _over_episodes(score: Score) -> _Sample:
    values = list(score.episodes.values())
    return _Sample(score.mean, statistics.variance(values) if len(values) > 1 else 0.0, len(values))


def _successes(score: Score) -> int:
    return sum(map(bool, score.episodes.values()))


def _success_variance(score: Score) -> float:
    """Return one episode's, after adding two successes and two failures so that it is never 0 (Agresti and Coull)."""
    rate = (_successes(score) + 2) / (len(score.episodes) + 4)
    return 100**2 * rate * (1 - rate)


def _wilson(score: Score) -> Interval:
    low, high = stats.binomtest(_successes(score), len(score.episodes)).proportion_ci(1 - ALPHA, "wilson")
    return 100 * float(low), 100 * float(high)
