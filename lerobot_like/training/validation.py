"""Scoring a policy on held-out episodes, for people who have a robot and no simulator."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lerobot_like import console, pulse, seeding
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.features import ACTION, pad_key
from lerobot_like.policies.policy import Policy
from lerobot_like.training.batches import assemble
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.evaluation import repeatable_kernels

_BATCH = 8  # Fixed, so that the result does not depend on how training splits its own batch.
_EPISODES_SHOWN, _ROWS_SHOWN, _COLUMNS_SHOWN = 2, 1000, 24


class Validation(NamedTuple):
    metrics: dict[str, float]
    predictions: dict[str, Any]  # Beside the recorded actions, for the report.


class Validator:
    """The same evenly spaced samples with the same noise each time, shared among the processes."""

    def __init__(self, held_out: Dataset, config: TrainConfig, devices: DeviceEnv) -> None:
        self._data, self._devices = held_out, devices
        rows = np.linspace(0, len(held_out) - 1, min(len(held_out), config.max_eval_samples)).round().astype(int)
        self._my_batches = devices.deal([rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)])

    @torch.no_grad()
    def score(self, policy: Policy) -> Validation:
        """Call it on every rank, with a plain copy of the policy."""
        self._devices.place(policy).eval()
        mine, progress = [], console.Progress("validating", len(self._my_batches), "batches")
        with pulse.doing("validating", pulse.Life.WORK), repeatable_kernels(), progress:
            for rows in self._my_batches:
                mine.append((rows, self._loss(policy, rows), self._plans(policy, rows)))
                progress.advance()
        parts = sorted(self._devices.collect(mine), key=lambda part: part[0][0])
        rows, plans = (
            np.concatenate([part[0] for part in parts]),
            torch.from_numpy(np.concatenate([part[2] for part in parts])),
        )
        recorded = self._data.read(rows, {ACTION: range(plans.shape[1])})
        is_inside = ~recorded[pad_key(ACTION)]
        metrics = {
            "val_loss": sum(loss * len(some) for some, loss, _ in parts) / len(rows),
            "val_action_error": (plans - recorded[ACTION]).abs().mean(-1)[is_inside].double().mean().item(),
        }
        return Validation(
            metrics, self._samples(rows, [plan[kept] for plan, kept in zip(plans, is_inside, strict=True)])
        )

    def _loss(self, policy: Policy, rows: np.ndarray) -> float:
        noise = seeding.generator(0, seeding.Stream.NOISE, int(rows[0]))
        batch = assemble([(self._data, rows)], slice(0, len(rows)), policy.config, noise)
        loss = policy({key: values.to(self._devices.device) for key, values in batch.items()})["loss"]
        return self._devices.to_host([loss]).item()

    def _plans(self, policy: Policy, rows: np.ndarray) -> np.ndarray:
        """(row, step, action): what the policy does before it plans again, as if an episode began at each row."""
        policy.reset(rows.tolist())
        chosen = []
        for step in range(policy.config.steps_per_plan()):
            keys = policy.config.input_features if policy.needs_observation else {}
            seen = self._data.read(rows, dict.fromkeys(keys, range(step, step + 1)))
            chosen.append(policy.select_action({policy.config.raw_key(key): seen[key][:, 0] for key in keys}))
        return self._devices.to_host(chosen).transpose(0, 1).numpy()

    def _samples(self, rows: np.ndarray, plans: list[torch.Tensor]) -> dict[str, Any]:
        """The start of a few episodes, each with the plans in it that do not overlap."""
        data, episodes = self._data, []
        for episode, start, stop in list(zip(data.episodes, data.starts, data.starts[1:], strict=False))[
            :_EPISODES_SHOWN
        ]:
            stop, free, shown = min(stop, start + _ROWS_SHOWN), start, []
            for row, plan in zip(rows.tolist(), plans, strict=True):
                if free <= row < stop:
                    shown.append({"first_row": int(row - start), "actions": plan[:, :_COLUMNS_SHOWN].tolist()})
                    free = row + len(plan)
            recorded = data.read(np.arange(start, stop), {ACTION: None})[ACTION][:, :_COLUMNS_SHOWN]
            episodes.append({"episode": episode, "recorded": recorded.tolist(), "plans": shown})
        size, names = plans[0].shape[1], data.source.readers[0].column_names.get(ACTION, [])
        names = names if len(names) == size else [f"action {column}" for column in range(size)]
        return {"names": names[:_COLUMNS_SHOWN], "episodes": episodes}
