import os
from dataclasses import dataclass
from pathlib import Path

from lerobot_like.errors import InputError
from lerobot_like.settings import setting, user_path


@dataclass
class DatasetConfig:
    root: Path | None = setting(None, "The dataset's folder.")
    repo_id: str | None = setting(None, "A dataset in LeRobot's local cache. --dataset.root wins over it.")
    episodes: list[int] | None = setting(None, "The episodes to use. All by default.", at_least=0)
    resize: tuple[int, int] | None = setting(
        None, "Every camera to [HEIGHT,WIDTH]. The policy will do the same to raw frames.", at_least=1, at_most=4096
    )
    cache: bool = setting(True, "Keep decoded frames on disk, shared by all processes on a host.")
    use_imagenet_stats: bool = setting(True, "Normalise images by ImageNet's statistics, not the dataset's.")

    @property
    def is_given(self) -> bool:
        return self.root is not None or self.repo_id is not None

    def folder(self) -> Path:
        if self.root is not None:
            if not self.root.exists():
                raise InputError(f"there is no dataset folder at {self.root}. Check --dataset.root.")
            return self.root
        assert self.repo_id is not None
        return find_dataset(self.repo_id)


def find_dataset(path_or_repo_id: str | os.PathLike) -> Path:
    path = user_path(path_or_repo_id)
    hub_home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface")
    cached = Path(os.environ.get("HF_LEROBOT_HOME") or hub_home / "lerobot").expanduser() / path
    for folder in path, cached:
        if folder.exists():
            return folder
    if path.is_absolute() or len(path.parts) != 2:
        raise InputError(f"there is no dataset folder at {path}. Check the path.")
    raise InputError(
        f"the dataset {path} is neither a folder nor in LeRobot's cache at {cached}, and datasets are not "
        f"downloaded for you. Run: hf download --repo-type dataset {path} --local-dir {cached}"
    )
