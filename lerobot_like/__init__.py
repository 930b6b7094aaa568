"""Train and evaluate robot policies. The public API is `__all__` here, in `backends` and in `extend`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lerobot_like.datasets.dataset import load_dataset
    from lerobot_like.envs import make_env
    from lerobot_like.errors import InputError, RunError
    from lerobot_like.policies.storage import load_policy
    from lerobot_like.scripts.common.python_api import evaluate, export, train

__all__ = ["InputError", "RunError", "evaluate", "export", "load_dataset", "load_policy", "make_env", "train"]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "InputError": "errors",
    "load_dataset": "datasets.dataset",
    "load_policy": "policies.storage",
    "make_env": "envs",
    "RunError": "errors",
    **dict.fromkeys(("train", "evaluate", "export"), "scripts.common.python_api"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
