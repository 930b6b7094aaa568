"""Scoring a policy on held-out episodes, for people who have a robot and no simulator."""

import numpy as np
import torch

from lerobot_like import pulse, seeding
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.features import ACTION, pad_key
from lerobot_like.policies.policy import Policy
from lerobot_like.training.batches import assemble
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.evaluation import repeatable_kernels

_BATCH = 8  # Fixed, so that the result does not depend on how training splits its own batch.


class Validator:
    """The same evenly spaced samples with the same noise each time, shared among the processes."""

    def __init__(self, held_out: Dataset, config: TrainConfig, devices: DeviceEnv) -> None:
        self._data, self._devices = held_out, devices
        rows = np.linspace(0, len(held_out) - 1, min(len(held_out), config.max_eval_samples)).round().astype(int)
        self._my_batches = devices.deal([rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)])

    @torch.no_grad()
    def score(self, policy: Policy) -> dict[str, float]:
        """Call it on every rank, with a plain copy of the policy."""
        self._devices.place(policy).eval()
        with pulse.doing("validating", pulse.Life.WORK), repeatable_kernels():
            mine = [(*self._loss(policy, rows), *self._action_error(policy, rows)) for rows in self._my_batches]
        loss, n_samples, error, n_actions = np.sum(sorted(self._devices.collect(mine)), axis=0).tolist()
        return {"val_loss": loss / n_samples, "val_action_error": error / n_actions}

    def _loss(self, policy: Policy, rows: np.ndarray) -> tuple[float, int]:
        noise = seeding.generator(0, seeding.Stream.NOISE, int(rows[0]))
        batch = assemble([(self._data, rows)], slice(0, len(rows)), policy.config, noise)
        loss = policy({key: values.to(self._devices.device) for key, values in batch.items()})["loss"]
        return self._devices.to_host([loss]).item() * len(rows), len(rows)

    def _action_error(self, policy: Policy, rows: np.ndarray) -> tuple[float, int]:
        """In raw units, over the actions that the policy takes before it plans again, as if an episode began there."""
        steps = range(getattr(policy.config, "n_action_steps", 1))
        policy.reset(rows.tolist())
        chosen = []
        for step in steps:
            keys = policy.config.input_features if policy.needs_observation else {}
            seen = self._data.read(rows, dict.fromkeys(keys, range(step, step + 1)))
            chosen.append(policy.select_action({policy.config.raw_key(key): seen[key][:, 0] for key in keys}))
        recorded = self._data.read(rows, {ACTION: steps})
        errors = (self._devices.to_host(chosen).transpose(0, 1) - recorded[ACTION]).abs().mean(-1)
        errors = errors[~recorded[pad_key(ACTION)]]
        return errors.sum().item(), len(errors)
