"""The baselines of training's `val_action_error`."""

import numpy as np

from lerobot_like.datasets.dataset import Dataset
from lerobot_like.features import ACTION, pad_key


def validation_baselines(held_out: Dataset, rows: np.ndarray, n_steps: int) -> dict[str, float]:
    """Return the errors of the mean action and of the previous one, on the `n_steps` actions from each of `rows`."""
    mean_action = held_out.read(np.arange(len(held_out)), {ACTION: None})[ACTION].numpy().mean(0, dtype=np.float64)
    window = held_out.read(rows, {ACTION: range(-1, n_steps)})
    actions, is_recorded = window[ACTION].double().numpy(), ~window[pad_key(ACTION)].numpy()
    row_weights = np.zeros((len(rows), 1))  # As in the policy's error, each dataset counts by its size.
    for own in held_out.dataset_rows():
        is_own = (rows >= own.start) & (rows < own.stop)
        row_weights[is_own] = len(own) / max(1, is_own.sum())

    baselines = {
        "val_baseline_mean_action": (mean_action, is_recorded[:, 1:]),
        "val_baseline_previous_action": (actions[:, :-1], is_recorded[:, 1:] & is_recorded[:, :-1]),
    }
    return {
        name: float(np.average(np.abs(actions[:, 1:] - predicted).mean(-1), weights=row_weights * is_scored))
        for name, (predicted, is_scored) in baselines.items()
        if is_scored.any()
    }
