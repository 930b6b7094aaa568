"""The flags of `compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lerobot_like.utils.settings import setting

Metric = Literal[
    "auto", "pc_success", "avg_max_reward", "avg_sum_reward", "action_error", "val_action_error", "val_loss", "loss"
]
METRIC_HELP = "What to compare. auto is success, else the return, else an action error."


@dataclass(frozen=True)
class CompareConfig:
    """Group runs by their settings, and test which groups differ."""

    runs: str | list[str] | None = setting(None, "Runs, evaluations, or folders of them, as [FIRST,SECOND].")
    output_dir: Path | None = setting(None, "For compare.json and report.html. By default under outputs/compare.")
    metric: Metric = setting("auto", METRIC_HELP)
