"""A checkpoint holds the unwrapped policy, and everything else that the next step depends on."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import Updater
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.signature import Signature
from lerobot_like.errors import RunError
from lerobot_like.evaluation.offline.digests import EpisodeDigests
from lerobot_like.features import Batch
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.policies.storage import save_policy
from lerobot_like.runs import retention
from lerobot_like.runs.folder import FORMAT_VERSION, PROGRESS_FILE, STATE_FOLDER, TRAIN_CONFIG_FILE, RunFolder
from lerobot_like.training.metrics import Totals
from lerobot_like.training.online import Collector
from lerobot_like.utils import checksums, files, heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.heartbeat import Liveness
from lerobot_like.utils.settings import build, to_dict
from lerobot_like.utils.tensors import read_tensors, write_tensors

_UPDATER_FILE = "updater.safetensors"
_REPLAY_FILE = "replay.safetensors"


@dataclass(frozen=True)
class Progress:
    """The fields of progress.json."""

    step: int
    steps: int  # The length of the run, as planned at that step.
    world_size: int
    dataset_fingerprint: str | None
    wandb_run_id: str | None
    unlogged_totals: Totals
    stream_layout: list[int] | None = None  # Ranks, workers and buffer size. With the step, they locate a stream.
    dataset_signature: Signature | None = None
    episodes: EpisodeDigests | None = None  # By which an offline evaluation recognises them.


@dataclass(frozen=True)
class _Snapshot:
    """A copy on the CPU, which later steps do not touch."""

    progress: Progress
    weights: Batch
    state: Batch
    replay: Batch


class Checkpointer:
    """Copies the training state on every rank, and writes it in the background on the main one."""

    def __init__(
        self,
        run: RunFolder,
        config: TrainConfig,
        devices: DeviceEnv,
        updater: Updater,
        collector: Collector | None,
        progress: Progress,
    ) -> None:
        self._run, self._config, self._devices = run, config, devices
        self._updater, self._collector, self._progress = updater, collector, progress
        self.saved_step = progress.step
        self.wandb_run_id = progress.wandb_run_id
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpointer")
        self._last_job: Future[None] = Future()
        self._last_job.set_result(None)

    def save(self, step: int, unlogged_totals: Totals) -> None:
        """Return as soon as there is a copy to write. Saving the same step again does nothing."""
        if step == self.saved_step:
            return
        self.saved_step = step
        started = time.perf_counter()
        with heartbeat.activity("saving", Liveness.SHARED_WORK):
            self._last_job.result()  # So that at most one snapshot is in memory.
            weights = self._updater.weights(keep=self._devices.is_main)
            state = self._updater.state(keep=self._devices.is_main)
        if self._devices.is_main:
            totals = {name: list(total) for name, total in unlogged_totals.items()}
            progress = dataclasses.replace(
                self._progress, step=step, wandb_run_id=self.wandb_run_id, unlogged_totals=totals
            )
            snapshot = _Snapshot(progress, weights, state, self._collector.state() if self._collector else {})
            waited_s = time.perf_counter() - started
            self._submit(lambda: self._write(snapshot, waited_s))
            self.prune()

    def prune(self) -> None:
        """Link the best checkpoint and remove those that --keep_last does not keep, once all are written."""
        self._submit(lambda: retention.prune(self._run, self._config.keep_last, self._config.best_by))

    def wait_for(self, step: int) -> None:
        """If `step` is being saved, hold every rank until it is on disk."""
        if step == self.saved_step:
            self._wait()
            self._devices.barrier()

    def raise_if_failed(self) -> None:
        if self._last_job.done():
            self._last_job.result()

    def close(self) -> None:
        with self._executor:
            self._wait()

    def _wait(self) -> None:
        with heartbeat.activity("saving", Liveness.WORK):
            self._last_job.result()

    def _submit(self, job: Callable[[], None]) -> None:
        def run_after(previous: Future[None]) -> None:
            previous.result()  # It raises again, so that nothing is pruned or written after a failed write.
            job()

        self._last_job = self._executor.submit(run_after, self._last_job)

    def _write(self, snapshot: _Snapshot, waited_s: float) -> None:
        """Empty `snapshot` along the way, since training needs the memory."""
        step, version = snapshot.progress.step, {"format_version": FORMAT_VERSION}
        checkpoint = self._run.checkpoint(step)
        with heartbeat.keep_alive(), self._run.writing(checkpoint):
            _check_finite(snapshot.weights | snapshot.state, step)
            with files.atomic_folder(checkpoint) as folder:
                (folder / STATE_FOLDER).mkdir()
                write_tensors(folder / STATE_FOLDER / _UPDATER_FILE, snapshot.state)
                if snapshot.replay:
                    write_tensors(folder / STATE_FOLDER / _REPLAY_FILE, snapshot.replay)
                snapshot.state.clear()
                save_policy(folder / POLICY_FOLDER, self._config.policy, snapshot.weights)
                snapshot.weights.clear()
                settings = to_dict(dataclasses.replace(self._config, resume=False, profile=False))
                settings["policy"]["push_to_hub"] = False  # Whoever reuses this file has not asked for an upload.
                files.write_json(folder / POLICY_FOLDER / TRAIN_CONFIG_FILE, version | settings)
                files.write_json(folder / STATE_FOLDER / PROGRESS_FILE, version | to_dict(snapshot.progress))
                checksums.write(folder)
                files.flush(self._run.metrics)  # A resumed run will not log these steps again.
            self._run.link_last()
        log.info(f"step {step}  saved {checkpoint}; training waited {waited_s:.2f} s for it")


def _check_finite(tensors: Batch, step: int) -> None:
    """A finite gradient can still overflow a weight or a moment, which the loss shows only a step later."""
    for name, tensor in tensors.items():
        # With NumPy, since torch would start a second thread pool beside the one that trains.
        if tensor.dtype == torch.float32 and not np.isfinite(tensor.numpy()).all():
            raise RunError(
                f"{name} was not finite after step {step}, so that step was not saved. Try a lower --optimizer.lr."
            )


def read_progress(checkpoint: Path) -> Progress:
    path = checkpoint / STATE_FOLDER / PROGRESS_FILE
    return build(Progress, files.read_versioned(path, FORMAT_VERSION), f"{path}:")


def read_updater_state(checkpoint: Path) -> Batch:
    return read_tensors(checkpoint / STATE_FOLDER / _UPDATER_FILE)


def read_replay(checkpoint: Path) -> Batch:
    return read_tensors(checkpoint / STATE_FOLDER / _REPLAY_FILE)
