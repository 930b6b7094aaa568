"""Scoring a policy on held-out episodes, for people who have a robot and no simulator."""

from typing import Any, NamedTuple

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets import mixing
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.evaluation.offline.baselines import validation_baselines
from lerobot_like.evaluation.offline.playback import at_recorded_pace
from lerobot_like.evaluation.rollout import deterministic_kernels
from lerobot_like.features import ACTION, TASK_EMBEDDING, pad_key
from lerobot_like.policies.policy import Policy
from lerobot_like.training.data_loader import collate
from lerobot_like.utils import console, heartbeat, seeding
from lerobot_like.utils.heartbeat import Liveness

_BATCH_SIZE = 8  # Fixed, so that the result does not depend on how training splits its own batch.
_PLOTTED_EPISODES, _PLOTTED_FRAMES, _PLOTTED_DIMENSIONS = 2, 1000, 24
_PLOTTED_DATASETS = 4


class ValidationResult(NamedTuple):
    metrics: dict[str, float]
    predictions: dict[str, Any]  # Beside the recorded actions, for the report.


class _BatchResult(NamedTuple):
    rows: np.ndarray
    loss: float
    chunks: np.ndarray


class _DatasetResult(NamedTuple):
    loss: float
    action_error: float
    n_frames: int  # These two count all of the dataset's held-out data, and not only what was scored.
    n_actions: float


class Validator:
    """Scores the same evenly spaced samples with the same noise each time. The ranks share them."""

    def __init__(self, held_out: Dataset, max_samples: int, devices: DeviceEnv) -> None:
        self._dataset, self._devices = held_out, devices
        named_rows = zip(held_out.source.short_names, held_out.dataset_rows(), strict=True)
        self._rows = {name: rows for name, rows in named_rows if rows}
        counts = mixing.share_out(max_samples, list(map(len, self._rows.values())))
        batches = []
        for rows, count in zip(self._rows.values(), counts, strict=True):  # No batch mixes datasets.
            scored = np.linspace(rows[0], rows[-1], count).round().astype(int)
            batches += [scored[start : start + _BATCH_SIZE] for start in range(0, count, _BATCH_SIZE)]
        self._batches = devices.deal(batches)

    @torch.no_grad()
    def validate(self, policy: Policy) -> ValidationResult:
        """Call it on every rank, with a plain copy of the policy."""
        self._devices.place(policy).eval()
        results = []
        progress = console.Progress("validating", len(self._batches), "batches")
        with (
            heartbeat.activity("validating", Liveness.WORK),
            deterministic_kernels(),
            at_recorded_pace(policy),
            progress,
        ):
            for rows in self._batches:
                results.append(_BatchResult(rows, self._loss(policy, rows), self._action_chunks(policy, rows)))
                progress.advance()
        results = sorted(self._devices.collect(results), key=lambda result: result.rows[0])

        rows = np.concatenate([result.rows for result in results])
        chunks = torch.from_numpy(np.concatenate([result.chunks for result in results]))
        recorded = self._dataset.read(rows, {ACTION: range(chunks.shape[1])})
        is_valid = ~recorded[pad_key(ACTION)]
        errors = (chunks - recorded[ACTION]).abs().mean(-1)
        by_dataset = {}
        for name, own_rows in self._rows.items():
            own = [result for result in results if int(result.rows[0]) in own_rows]
            is_own = torch.from_numpy((rows >= own_rows.start) & (rows < own_rows.stop))
            own_errors, n_scored = errors[is_valid & is_own[:, None]], int(is_own.sum())
            loss = sum(result.loss * len(result.rows) for result in own) / n_scored
            n_actions = len(own_errors) * len(own_rows) / n_scored
            by_dataset[name] = _DatasetResult(loss, own_errors.double().mean().item(), len(own_rows), n_actions)
        unpadded = [chunk[mask] for chunk, mask in zip(chunks, is_valid, strict=True)]
        metrics = self._metrics(by_dataset) | validation_baselines(self._dataset, rows, chunks.shape[1])
        return ValidationResult(metrics, self._predictions(rows, unpadded))

    def _metrics(self, by_dataset: dict[str, _DatasetResult]) -> dict[str, float]:
        """The overall means ignore --dataset.weights, so that runs with different weights can be compared."""
        results = by_dataset.values()
        n_actions = sum(result.n_actions for result in results)
        metrics = {
            "val_loss": sum(result.loss * (result.n_frames / len(self._dataset)) for result in results),
            "val_action_error": sum(result.action_error * (result.n_actions / n_actions) for result in results),
        }
        if len(self._dataset.source.readers) > 1:
            for name, result in by_dataset.items():
                metrics |= {f"val_loss/{name}": result.loss, f"val_action_error/{name}": result.action_error}
        return metrics

    def _loss(self, policy: Policy, rows: np.ndarray) -> float:
        first = next(own.index(int(rows[0])) for own in self._rows.values() if int(rows[0]) in own)
        noise = seeding.generator(0, seeding.Stream.NOISE, first)
        batch = collate([(self._dataset, rows)], slice(0, len(rows)), policy.config, noise)
        if policy.known_tasks:  # A held-out sentence need not be a known one.
            batch |= self._dataset.read(rows, {TASK_EMBEDDING: None})
        loss = policy({key: values.to(self._devices.device) for key, values in batch.items()})["loss"]
        return self._devices.to_host([loss]).item()

    def _action_chunks(self, policy: Policy, rows: np.ndarray) -> np.ndarray:
        """Return (rows, steps, action): what the policy does before it replans, as if an episode began at each row."""
        policy.reset(rows.tolist())
        actions, inputs = [], list(policy.config.input_features)
        if policy.known_tasks:
            inputs.append(TASK_EMBEDDING)
        for step in range(policy.config.steps_per_plan()):
            keys = inputs if policy.needs_observation else []
            frames = self._dataset.read(rows, dict.fromkeys(keys, range(step, step + 1)))
            actions.append(policy.select_action(policy.raw_observation({key: frames[key][:, 0] for key in keys})))
        return self._devices.to_host(actions).transpose(0, 1).numpy()

    def _plotted_positions(self) -> list[int]:
        """Return the indices into the held-out episodes of the first few, or of each dataset's first."""
        if len(self._rows) == 1:
            return list(range(min(_PLOTTED_EPISODES, len(self._dataset.episodes))))
        return [part.start for part in self._dataset.dataset_slices() if part.start < part.stop][:_PLOTTED_DATASETS]

    def _predictions(self, rows: np.ndarray, chunks: list[torch.Tensor]) -> dict[str, Any]:
        """Return validation.json's content: the start of a few episodes, with chunks that do not overlap."""
        dataset, episodes = self._dataset, []
        for index in self._plotted_positions():
            start = dataset.starts[index]
            stop = min(dataset.starts[index + 1], start + _PLOTTED_FRAMES)
            next_free_row, plotted = start, []
            for row, chunk in zip(rows.tolist(), chunks, strict=True):
                if next_free_row <= row < stop:
                    plotted.append({"first_row": int(row - start), "actions": chunk[:, :_PLOTTED_DIMENSIONS].tolist()})
                    next_free_row = row + len(chunk)
            recorded = dataset.read(np.arange(start, stop), {ACTION: None})[ACTION][:, :_PLOTTED_DIMENSIONS]
            episodes.append({"episode": dataset.episodes[index], "recorded": recorded.tolist(), "plans": plotted})
        action_dim = chunks[0].shape[1]
        names = dataset.source.layout.names.get(ACTION, [])
        if len(names) != action_dim:
            names = [f"action {dimension}" for dimension in range(action_dim)]
        return {"names": names[:_PLOTTED_DIMENSIONS], "episodes": episodes}
