"""The `--dataset.*` flags, and finding the datasets that they name."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from lerobot_like.datasets import mixing, selection
from lerobot_like.datasets.mirror import parse_mirror
from lerobot_like.datasets.selection import EpisodeList
from lerobot_like.errors import InputError
from lerobot_like.features import ENV_STATE, MAX_IMAGE_SIDE, STATE
from lerobot_like.utils import hub
from lerobot_like.utils.columns import Columns, checked_columns
from lerobot_like.utils.flag_text import NULL_WORDS
from lerobot_like.utils.sentences import checked
from lerobot_like.utils.settings import setting, sparse_setting, user_path
from lerobot_like.utils.text import plural

DEFAULT_CACHE_LIMIT_GB = 100.0
NOISE_FIELDS = {STATE: "state_noise", ENV_STATE: "environment_state_noise"}


@dataclass(frozen=True)
class ImageTransformsConfig:
    """Image augmentation."""

    enable: bool = setting(False, "Apply all of the random transforms below to each training sample's images.")
    brightness: float = setting(0.2, "Scale the brightness by 1 plus or minus up to this.", at_least=0, at_most=1)
    contrast: float = setting(0.2, "Scale the contrast by 1 plus or minus up to this.", at_least=0, at_most=1)
    saturation: float = setting(0.5, "Scale the saturation by 1 plus or minus up to this.", at_least=0, at_most=1)
    hue: float = setting(0.05, "Rotate the hue by up to this fraction of a full turn.", at_least=0, at_most=0.5)
    crop: float = setting(0.05, "Crop up to this fraction of the height and width, and resize.", at_least=0, below=1)
    shift: int = sparse_setting(
        0, "Move the image by up to this many pixels each way. Edges repeat.", at_least=0, at_most=MAX_IMAGE_SIDE
    )


@dataclass(frozen=True)
class DatasetConfig:
    """Where the data is, and which part of it to read."""

    root: str | list[str] | None = setting(None, "The dataset's folder, file or bucket URL, or a list of them.")
    repo_id: str | list[str] | None = setting(None, "The dataset's hub id, or a list. --dataset.root overrides it.")
    revision: str | None = setting(None, "A branch, tag or commit on the hub. By default main.")
    episodes: EpisodeList | None = setting(None, "The episodes to use, as in [0-9,12], ends included. By default all.")
    exclude_episodes: EpisodeList | None = setting(None, "The episodes to leave out.")
    eval_episodes: EpisodeList | None = setting(None, "The episodes to hold out for validation.")
    weights: list[float] | None = setting(None, "Each dataset's share of the samples, as in [3,1]. By default by size.")
    cameras: list[str] | None = setting(None, "The cameras to use, by key or by its last part. By default all.")
    columns: dict[str, str | list[str]] | None = setting(
        None, """Build keys from recorded columns, as in '{action: [arm, "hand[0:2]", "base[yaw]"]}'."""
    )
    resize: tuple[int, int] | None = setting(
        None, "Resize all images to [HEIGHT,WIDTH]. The policy does the same at inference.", at_least=1, at_most=4096
    )
    fps: float | None = setting(None, "The frame rate of HDF5 and zarr datasets. By default 50 and 10.", above=0)
    single_task: str | list[str] | None = sparse_setting(
        None, "A sentence for all frames, in place of the dataset's own. With a list, one for each dataset, or null."
    )
    eval_split: float = setting(0.0, "The fraction of the episodes held out for validation.", at_least=0, below=1)
    streaming: bool = setting(False, "Stream the data during training, with no disk cache and little memory.")
    buffer_size: int = setting(1024, "Samples in each streaming worker's shuffle buffer.", at_least=1)
    cache: bool = setting(True, "Cache decoded frames on disk, shared by all processes on a host.")
    cache_limit_gb: float = setting(DEFAULT_CACHE_LIMIT_GB, "The frame cache's limit, over all datasets.", at_least=0)
    on_device: bool | None = setting(None, "Keep all images on the device. By default, on a GPU with spare memory.")
    use_imagenet_stats: bool = setting(True, "Normalise images with ImageNet's statistics, not the dataset's.")
    state_noise: float = sparse_setting(
        0.0,
        "Noise on observation.state in training, as a share of each dimension's deviation.",
        at_least=0,
        at_most=100,
    )
    environment_state_noise: float = sparse_setting(
        0.0, "The same for observation.environment_state.", at_least=0, at_most=100
    )
    mirror: dict[str, str] | None = sparse_setting(
        None, "Mirror half of the samples. Maps each key to its terms, such as 'x1, x0, 512 - x2', or to a flip."
    )
    image_transforms: ImageTransformsConfig = field(default_factory=ImageTransformsConfig)

    def __post_init__(self) -> None:
        parse_mirror(self.mirror)
        for name in selection.LIST_FIELDS:
            selection.parse(getattr(self, name), name)
        if self.eval_episodes and self.eval_split:
            raise InputError(
                "--dataset.eval_episodes and --dataset.eval_split both choose the episodes to hold out. "
                "Drop one, or set --dataset.eval_split=0."
            )
        if self.weights is not None:
            mixing.check_weights(self.weights, self._names)
        if len(self.single_tasks) != max(1, len(self._names)):
            raise InputError(
                f"--dataset.single_task lists {plural(len(self.single_tasks), 'sentence')} for "
                f"{plural(len(self._names), 'dataset')}. Give one for each, with null for one that keeps its own."
            )

    @property
    def _names(self) -> list[str]:
        given = self.root or self.repo_id or []
        return [given] if isinstance(given, str) else given

    @property
    def single_tasks(self) -> list[str | None]:
        """For each dataset, the sentence that replaces its own, or None."""
        given = self.single_task
        texts = given if isinstance(given, list) else [given] * max(1, len(self._names))
        return [None if text in (None, *NULL_WORDS) else checked(text, "--dataset.single_task") for text in texts]

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_split or self.eval_episodes)

    @property
    def noise_shares(self) -> dict[str, float]:
        """The strength of the noise, for each key that gets any."""
        return {key: share for key, name in NOISE_FIELDS.items() if (share := getattr(self, name))}

    @property
    def is_given(self) -> bool:
        return bool(self.root or self.repo_id)

    @property
    def built_columns(self) -> Columns | None:
        return None if self.columns is None else checked_columns(self.columns)

    def locations(self) -> list[Path | str]:
        """Return each dataset's location: an absolute path that exists, a URL or a hub id."""
        locations = [_locate(name, self.revision, allow_repo_id=not self.root) for name in self._names]
        if len(set(locations)) < len(locations):
            raise InputError("a dataset is named twice. Name each once.")
        return locations

    def check_outside(self, folder: Path) -> None:
        """Refuse an output folder that lies inside a dataset."""
        for location in self.locations():
            if isinstance(location, Path) and folder.resolve().is_relative_to(location.resolve()):
                raise InputError(
                    f"{folder} is inside the dataset, which is never written to. Set another --output_dir."
                )


def _locate(name: str | os.PathLike, revision: str | None, allow_repo_id: bool) -> Path | str:
    text = os.fspath(name)
    is_url = "://" in text
    if is_url or (path := user_path(text)).exists():
        if revision:
            raise InputError(f"--dataset.revision is for a dataset on the hub, but {text} is not one. Drop it.")
        return text if is_url else path.absolute()
    if not allow_repo_id or not hub.is_repo_id(text):
        hint = " For a dataset on the hub, use --dataset.repo_id." if hub.is_repo_id(text) else ""
        raise InputError(f"there is no dataset folder at {path}. Check the path.{hint}")
    if revision:
        return f"{text.partition('@')[0]}@{revision}"
    local_copy = lerobot_home() / text
    return local_copy.absolute() if local_copy.is_dir() else text


def lerobot_home() -> Path:
    """Return the folder where LeRobot keeps the datasets that it has recorded or downloaded."""
    hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser()
