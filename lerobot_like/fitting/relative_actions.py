"""The statistics of relative chunks, and a warning for data that they do not suit."""

import numpy as np

from lerobot_like.datasets import statistics
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.mirror import parse_mirror
from lerobot_like.datasets.stream import Stream
from lerobot_like.features import ACTION, STATE, Stats, pad_key
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.denoising.options import STEP_SCALE, DenoisingOptions
from lerobot_like.policies.relative.config import RelativeActionsConfig
from lerobot_like.utils import seeding
from lerobot_like.utils.columns import list_names
from lerobot_like.utils.console import log

_MAX_VALUES = 2**24  # Beyond it, the statistics come from the chunks at evenly spaced frames.
_WIDER = 1.05
_MIN_STEP_SCALE = 0.05  # A robot that reaches each target exactly has no offset at the step before the present.


def with_relative_actions(stats: Stats, dataset: Dataset | Stream, policy: PolicyConfig, data: DatasetConfig) -> Stats:
    """Return `stats`, in which each relative dimension of the action has those of its unpadded offsets."""
    if not isinstance(policy, RelativeActionsConfig):
        return stats
    if not (origins := policy.action_origins()):
        if policy.relative_state_joints or policy.relative_exclude_joints != type(policy).relative_exclude_joints:
            log.warning("--policy.relative_* is unused without --policy.use_relative_actions=true.")
        return stats
    relative, paired = list(origins), list(origins.values())
    absolute = [name for index, name in enumerate(policy.action_names) if index not in origins]
    log.info(f"the action is relative to {STATE}; kept absolute: {list_names(absolute) or 'none'}")

    episodes = dataset.subset if isinstance(dataset, Stream) else dataset
    window = policy.windows()[ACTION]
    assert window is not None
    n_rows = min(len(episodes), max(1, _MAX_VALUES // (len(window) * len(policy.action_names))))
    rows = np.linspace(0, len(episodes) - 1, n_rows).round().astype(int)
    batch = {key: values.numpy() for key, values in episodes.read(rows, {ACTION: window, STATE: None}).items()}
    if mirrors := parse_mirror(data.mirror)[0]:
        batch = {key: np.concatenate([each, mirrors.get(key, np.asarray)(each)]) for key, each in batch.items()}
    chunks, state = batch[ACTION][..., relative], batch[STATE]
    _warn_if_unrelated(chunks[:, window.index(0)], state[:, paired], [policy.action_names[each] for each in relative])

    if share := data.noise_shares.get(STATE):  # In training the offsets start from the noisy state, and so are wider.
        noise = seeding.generator(0, seeding.Stream.STATE_AUGMENTATION).standard_normal(state.shape)
        state = state + (share * stats[STATE]["std"] * noise).astype(np.float32)
    chunks = chunks - state[:, None, paired]
    offsets = chunks[~batch[pad_key(ACTION)]]
    merged = {name: np.array(values, np.float64) for name, values in stats[ACTION].items()}
    for name, values in (statistics.column_stats(offsets) | statistics.quantiles(offsets)).items():
        merged[name][relative] = values
    if isinstance(policy, DenoisingOptions) and policy.normalize_each_step:
        merged[STEP_SCALE] = np.ones((len(window), len(policy.action_names)))
        merged[STEP_SCALE][:, relative] = _step_scales(chunks - merged["mean"][relative])
    return stats | {ACTION: merged}


def _step_scales(deviations: np.ndarray) -> np.ndarray:
    """Map (chunks, T, A) to each step's root mean square, as a share of that over all steps, (T, A)."""
    squares = np.square(deviations).mean(0)
    shares = np.divide(squares, squares.mean(0), out=np.ones_like(squares), where=squares.any(0))
    return np.sqrt(shares).clip(min=_MIN_STEP_SCALE)


def _warn_if_unrelated(actions: np.ndarray, states: np.ndarray, names: list[str]) -> None:
    """A target lies near the state, so subtracting that narrows it. A velocity, or another unit, gets wider."""
    is_wider = (actions - states).std(0, dtype=np.float64) > _WIDER * actions.std(0, dtype=np.float64)
    if is_wider.any():
        log.warning(
            f"{list_names([names[index] for index in np.flatnonzero(is_wider)])} varies more once the state is "
            "subtracted, so it may be no target for the state. Keep it absolute with --policy.relative_exclude_joints."
        )
