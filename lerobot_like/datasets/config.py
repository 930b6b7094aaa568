import os
from dataclasses import dataclass, field
from pathlib import Path

from lerobot_like import hub
from lerobot_like.errors import InputError
from lerobot_like.settings import setting, user_path

DEFAULT_CACHE_LIMIT_GB = 100.0


@dataclass
class ImageTransformsConfig:
    """Augmentation."""

    enable: bool = setting(False, "Vary the colour and the crop of each training sample's pictures.")
    brightness: float = setting(0.2, "Scaled by up to this share, either way.", at_least=0, at_most=1)
    contrast: float = setting(0.2, "Likewise.", at_least=0, at_most=1)
    saturation: float = setting(0.5, "Likewise.", at_least=0, at_most=1)
    hue: float = setting(0.05, "Turned by up to this share of the colour circle.", at_least=0, at_most=0.5)
    crop: float = setting(0.05, "Up to this share of each side is cut off, and the rest enlarged.", at_least=0, below=1)


@dataclass
class DatasetConfig:
    """Where the data is, and which part of it to read."""

    root: str | list[str] | None = setting(None, "The dataset's folder, file or bucket URL. Or a list of them.")
    repo_id: str | list[str] | None = setting(None, "Its id on the hub, or a list. --dataset.root wins over it.")
    revision: str | None = setting(None, "A branch, tag or commit on the hub. By default main.")
    episodes: list[int] | None = setting(None, "The episodes to use. All by default.", at_least=0)
    cameras: list[str] | None = setting(None, "The cameras to use, by key or by its last part. All by default.")
    resize: tuple[int, int] | None = setting(
        None, "Every camera to [HEIGHT,WIDTH]. The policy will do the same to raw frames.", at_least=1, at_most=4096
    )
    fps: float | None = setting(None, "For HDF5 and zarr, which store no rate. By default 50 and 10.", above=0)
    eval_split: float = setting(0.0, "The share of the episodes held out for validation.", at_least=0, below=1)
    streaming: bool = setting(False, "Read as training goes, with nothing kept on disk and little in memory.")
    buffer_size: int = setting(1024, "Samples that each streaming worker holds and shuffles.", at_least=1)
    cache: bool = setting(True, "Keep decoded frames on disk, shared by all processes on a host.")
    cache_limit_gb: float = setting(DEFAULT_CACHE_LIMIT_GB, "For all datasets' frames together.", at_least=0)
    on_device: bool | None = setting(None, "Keep all pictures on the device. By default on a GPU with room to spare.")
    use_imagenet_stats: bool = setting(True, "Normalise images by ImageNet's statistics, not the dataset's.")
    image_transforms: ImageTransformsConfig = field(default_factory=ImageTransformsConfig)

    @property
    def is_given(self) -> bool:
        return bool(self.root or self.repo_id)

    def locations(self) -> list[Path | str]:
        """Each is an absolute path that exists, a URL or a hub id."""
        given = self.root or self.repo_id or []
        names = [given] if isinstance(given, str) else given
        found = [locate(name, self.revision, may_be_id=not self.root) for name in names]
        if len(set(found)) < len(found):
            raise InputError("a dataset is named twice. Name each once.")
        return found

    def check_outside(self, folder: Path) -> None:
        for location in self.locations():
            if isinstance(location, Path) and folder.resolve().is_relative_to(location.resolve()):
                raise InputError(
                    f"{folder} is inside the dataset, which is never written to. Set another --output_dir."
                )


def locate(name: str | os.PathLike, revision: str | None, may_be_id: bool) -> Path | str:
    text = os.fspath(name)
    if "://" in text or (path := user_path(text)).exists():
        if revision:
            raise InputError(f"--dataset.revision is for a dataset on the hub, but {text} is not one. Drop it.")
        return text if "://" in text else path.absolute()
    if not may_be_id or not hub.is_repo_id(text):
        hint = " For a dataset on the hub, use --dataset.repo_id." if hub.is_repo_id(text) else ""
        raise InputError(f"there is no dataset folder at {path}. Check the path.{hint}")
    if not revision and (lerobot_home() / text).is_dir():
        return (lerobot_home() / text).absolute()
    return f"{text.partition('@')[0]}@{revision}" if revision else text


def lerobot_home() -> Path:
    """Where LeRobot keeps the datasets that it has recorded or downloaded."""
    hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface")
    return Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser()
