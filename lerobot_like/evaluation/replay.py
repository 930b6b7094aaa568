"""Giving the videos to failed episodes, which are known only once all are scored. Imports no torch."""

from collections.abc import Iterable

from lerobot_like.evaluation.episode import Episodes
from lerobot_like.evaluation.metrics import EpisodeResult


def most_worth_watching(episodes: Iterable[EpisodeResult], count: int) -> list[EpisodeResult]:
    """Return the first failures, and then the first successes. Without a goal, those are the first episodes."""
    return sorted(episodes, key=lambda episode: (episode.success, episode.seed, episode.task))[:count]


def keep_traces(episodes: list[EpisodeResult], count: int) -> list[EpisodeResult]:
    """Drop the traces of all but the `count` that may still be replayed, and return those."""
    kept = most_worth_watching([episode for episode in episodes if episode.trace], count)
    keys = {episode.key for episode in kept}
    for episode in episodes:
        if episode.key not in keys:
            episode.trace = None
    return kept


def replay(scored: EpisodeResult, episodes: Episodes) -> bytes | None:
    """Return a video of the episode, or None if the same seed and actions have given another one.

    No policy is needed. The simulator is observed at the same steps, since that may draw from its generator.
    """
    key, trace = scored.key, scored.trace
    assert trace is not None
    try:
        episodes.start(key, True, trace.observes_at_start, trace.perturbations, keeps_trace=True)
        for actions, observes in trace.moves:
            episodes.advance(key, actions, observes)
        again = episodes.finish(key)
    finally:
        episodes.drop_all()
    return again.video if _outcome(again) == _outcome(scored) else None


def _outcome(episode: EpisodeResult) -> str:
    """As text, in which NaN equals NaN."""
    scores = episode.success, episode.held, episode.unstable, episode.length, episode.sum_reward, episode.max_reward
    return repr((scores, episode.trace and episode.trace.last_state))
