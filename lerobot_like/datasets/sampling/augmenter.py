"""A run's augmentation in two halves: drawing its parameters on the CPU, and applying them on any device."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from lerobot_like.datasets.config import NOISE_FIELDS, DatasetConfig
from lerobot_like.datasets.mirror import FLIPS, mirrored_sentence, parse_mirror, parse_word_swaps
from lerobot_like.datasets.sampling import augment
from lerobot_like.features import ACTION, KNOWN_TASK, Batch, Feature, camera_keys
from lerobot_like.utils import seeding
from lerobot_like.utils.seeding import Stream


class Augmenter:
    """The parameters travel in the batch, under keys such as `observation.image_shift`, until they are applied."""

    def __init__(self, config: DatasetConfig, inputs: Mapping[str, Feature], sentences: Sequence[str] = ()) -> None:
        """`sentences` are those that a language policy knows."""
        self._transforms = transforms = config.image_transforms
        self._cameras = camera_keys(inputs) if transforms.enable else []
        self._noisy_keys = [key for key in config.noise_shares if key in inputs]
        vectors, flips = parse_mirror(config.mirror)
        self._mirrors = {key: mirror for key, mirror in vectors.items() if key in inputs or key == ACTION}
        self._flips = {key: FLIPS[name] for key, name in flips.items() if key in inputs}
        self._mirrored_tasks = _mirrored_rows(sentences, parse_word_swaps(config.mirror))
        # Brightness alone needs no colour matrix. Runs without shifts keep it, as they resume with its rounding.
        is_simple = not (transforms.contrast or transforms.saturation or transforms.hue or transforms.crop)
        self._uses_matrix = not (is_simple and transforms.shift)

    def draw(self, batch: Batch, seed: int, step: int, batch_size: int, part: slice) -> Batch:
        """Return the parameters for `batch`, which is `part` of the step's global batch, and its mirrored vectors."""
        transforms = self._transforms
        params: Batch = {}
        if self._mirrors:
            is_mirrored = seeding.generator(seed, Stream.MIRROR, step).random(batch_size)[part] < 0.5
            params |= {f"{key}_flip": torch.from_numpy(is_mirrored) for key in self._flips}
            for key, mirror in self._mirrors.items():
                values = batch[key].float().numpy().copy()
                values[is_mirrored] = mirror(values[is_mirrored])
                params[key] = torch.from_numpy(values)
            if self._mirrored_tasks is not None:
                rows = batch[KNOWN_TASK].numpy()
                params[KNOWN_TASK] = torch.from_numpy(np.where(is_mirrored, self._mirrored_tasks[rows], rows))
        generator = seeding.generator(seed, Stream.AUGMENTATION, step)
        for index, key in enumerate(self._cameras):
            draws = generator.uniform(-1, 1, (batch_size, augment.N_DRAWS))[part]
            if self._uses_matrix:
                params[f"{key}_augmentation"] = augment.sample_params(draws, transforms)
            elif transforms.brightness:
                params[f"{key}_gain"] = torch.from_numpy(1 + transforms.brightness * draws[:, 0]).float()
            if limit := transforms.shift:
                shifts = seeding.generator(seed, Stream.SHIFT_AUGMENTATION, step, index)
                params[f"{key}_shift"] = torch.from_numpy(shifts.integers(-limit, limit + 1, (batch_size, 2))[part])
        for key in self._noisy_keys:
            noise = seeding.generator(seed, Stream.STATE_AUGMENTATION, step, list(NOISE_FIELDS).index(key))
            shape = batch_size, *batch[key].shape[1:]
            params[f"{key}_noise"] = torch.from_numpy(noise.standard_normal(shape, np.float32)[part])
        return params

    def transform_images(self, batch: Batch) -> None:
        """Apply the images' parameters, and take them out of the batch."""
        for key, flip in self._flips.items():
            batch[key] = augment.flip(batch[key], batch.pop(f"{key}_flip"), *flip)
        for key in self._cameras:
            if self._uses_matrix:
                batch[key] = augment.apply(batch[key], batch.pop(f"{key}_augmentation"), self._transforms.crop > 0)
            if self._transforms.shift:
                batch[key] = augment.shift(batch[key], batch.pop(f"{key}_shift"), batch.pop(f"{key}_gain", None))

    def add_state_noise(self, batch: Batch, noise_std: Batch) -> None:
        """Likewise for the noise, given each key's standard deviations in raw units."""
        for key in self._noisy_keys:
            batch[key] = batch[key] + noise_std[key] * batch.pop(f"{key}_noise")


def _mirrored_rows(sentences: Sequence[str], swaps: Mapping[str, str]) -> np.ndarray | None:
    """Return where each sentence's mirror image is. Only one that is not in this run's data may have none."""
    if not (sentences and swaps):
        return None
    rows = {sentence: row for row, sentence in enumerate(sentences)}
    return np.array([rows.get(mirrored_sentence(sentence, swaps), row) for sentence, row in rows.items()])
