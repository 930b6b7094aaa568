"""The part of building a batch that a GPU does better: looking its images up, and augmenting it."""

import math

import numpy as np
import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.dataset import Dataset, Rows
from lerobot_like.datasets.sampling.augmenter import Augmenter
from lerobot_like.errors import InputError
from lerobot_like.features import Batch, camera_keys
from lerobot_like.utils import console
from lerobot_like.utils.console import log

_SHARE_OF_FREE_MEMORY = 1 / 3  # The rest is for the model, whose needs are not known yet.
_UPLOAD_BYTES = 2**27


class DeviceTransforms:
    def __init__(
        self, dataset: Rows | None, config: TrainConfig, devices: DeviceEnv, n_steps: int, noise_std: Batch
    ) -> None:
        self._devices = devices
        self._augmenter = Augmenter(config.dataset, config.policy.input_features)
        self._cameras = camera_keys(config.policy.input_features)
        self.is_active = devices.gpu is not None or bool(config.dataset.on_device)
        self._noise_std = devices.send(noise_std) if self.is_active else noise_std
        self.images: Batch = {}  # If the device holds all of the dataset's, a batch carries only their indices.
        if isinstance(dataset, Dataset) and self._cameras and self._should_upload(dataset, config, n_steps):
            self.images = {key: self._upload(dataset, key) for key in self._cameras}

    def apply(self, batch: Batch) -> Batch:
        if self.is_active:
            batch = self._devices.send(batch)
            for key, images in self.images.items():
                batch[key] = images[batch[key]].movedim(-1, -3)
            self._augmenter.transform_images(batch)
        self._augmenter.add_state_noise(batch, self._noise_std)
        return batch

    def _should_upload(self, dataset: Dataset, config: TrainConfig, n_steps: int) -> bool:
        asked = config.dataset.on_device
        pays_off = n_steps * config.batch_size >= len(dataset) * self._devices.world_size and not config.is_online
        if self._devices.gpu is None or asked is False or not (asked or pays_off):
            return bool(asked)
        size = len(dataset) * sum(math.prod(dataset.features[key].shape) for key in self._cameras)
        free, _ = torch.cuda.mem_get_info(self._devices.device)
        if asked and size > free:
            raise InputError(
                f"the images take {size / 1e9:.1f} GB, and {self._devices.device} has {free / 1e9:.1f} GB free. "
                "Drop --dataset.on_device, or use --dataset.resize."
            )
        fits = bool(asked) or size < _SHARE_OF_FREE_MEMORY * free
        log.info(f"the images ({size / 1e9:.2f} GB) {'stay on the GPU' if fits else 'are sent batch by batch'}")
        return fits

    def _upload(self, dataset: Dataset, key: str) -> torch.Tensor:
        """Return all of a camera's images on the device, as (frames, height, width, 3) uint8."""
        images = torch.empty((len(dataset), *dataset.source.shape(key)), dtype=torch.uint8, device=self._devices.device)
        n_chunks = min(len(dataset), math.ceil(images.nbytes / _UPLOAD_BYTES))
        with console.Progress(f"uploading {key}", len(dataset), "frames") as progress:
            for rows in np.array_split(np.arange(len(dataset)), n_chunks):
                images[rows[0] : rows[-1] + 1] = dataset.read(rows, {key: None})[key].movedim(-3, -1)
                progress.advance(len(rows))
        return images
