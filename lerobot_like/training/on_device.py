"""The part of making a batch that a GPU does better: looking its pictures up, and augmenting them."""

import math

import numpy as np
import torch

from lerobot_like import console
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets import augment
from lerobot_like.datasets.dataset import Dataset, Rows
from lerobot_like.errors import InputError
from lerobot_like.features import Batch, camera_keys
from lerobot_like.training.config import TrainConfig

_SHARE_OF_FREE_MEMORY = 1 / 3  # The rest is for the model, whose needs are not known yet.
_BYTES_AT_ONCE = 2**27


def plan_key(key: str) -> str:
    """Names a camera's augmentation, where a batch still has it to come."""
    return f"{key}_augmentation"


class DeviceStage:
    def __init__(self, dataset: Rows | None, config: TrainConfig, devices: DeviceEnv, n_steps: int) -> None:
        self._devices, self._crops = devices, config.dataset.image_transforms.crop > 0
        self._cameras = camera_keys(config.policy.input_features)
        self.augments = devices.gpu is not None or bool(config.dataset.on_device)
        self.pictures: Batch = {}  # All of the dataset's. Batches then name them by row.
        if isinstance(dataset, Dataset) and self._cameras and self._should_hold(dataset, config, n_steps):
            self.pictures = {key: self._upload(dataset, key) for key in self._cameras}

    def finish(self, batch: Batch) -> Batch:
        if not self.augments:
            return batch
        batch = self._devices.send(batch)
        for key in self._cameras:
            if key in self.pictures:
                batch[key] = self.pictures[key][batch[key]].movedim(-1, -3)
            if plan_key(key) in batch:
                batch[key] = augment.apply(batch[key], batch.pop(plan_key(key)), self._crops)
        return batch

    def _should_hold(self, dataset: Dataset, config: TrainConfig, n_steps: int) -> bool:
        asked = config.dataset.on_device
        would_pay = n_steps * config.batch_size >= len(dataset) * self._devices.world_size and not config.is_online
        if self._devices.gpu is None or asked is False or not (asked or would_pay):
            return bool(asked)
        size = len(dataset) * sum(math.prod(dataset.features[key].shape) for key in self._cameras)
        free, _ = torch.cuda.mem_get_info(self._devices.device)
        if asked and size > free:
            raise InputError(
                f"the pictures take {size / 1e9:.1f} GB, and {self._devices.device} has {free / 1e9:.1f} GB free. "
                "Drop --dataset.on_device, or use --dataset.resize."
            )
        fits = bool(asked) or size < _SHARE_OF_FREE_MEMORY * free
        console.say(f"the pictures ({size / 1e9:.2f} GB) " + ("stay on the GPU" if fits else "are sent batch by batch"))
        return fits

    def _upload(self, dataset: Dataset, key: str) -> torch.Tensor:
        shape = dataset.source.shape(key)
        held = torch.empty((len(dataset), *shape), dtype=torch.uint8, device=self._devices.device)
        pieces = np.array_split(np.arange(len(dataset)), min(len(dataset), math.ceil(held.nbytes / _BYTES_AT_ONCE)))
        with console.Progress(f"sending {key}", len(dataset), "frames") as progress:
            for rows in pieces:
                held[rows[0] : rows[-1] + 1] = dataset.read(rows, {key: None})[key].movedim(-3, -1)
                progress.advance(len(rows))
        return held
