"""The flags of `sweep` itself. It hands all others to `train`."""

from dataclasses import dataclass
from pathlib import Path

from lerobot_like.comparison.config import METRIC_HELP, Metric
from lerobot_like.utils.flag_text import FlagText
from lerobot_like.utils.settings import setting


@dataclass(frozen=True)
class SweepConfig:
    """Train one run for each combination in a grid, side by side, and compare them. Takes all of train's flags too."""

    grid: dict[str, list[FlagText]] = setting(
        {}, "Each flag's values, as in '{seed: [1,2,3], optimizer.lr: [1e-4,1e-3]}'."
    )
    output_dir: Path | None = setting(None, "Each run gets a folder in it. Give the same one again to go on.")
    metric: Metric = setting("auto", METRIC_HELP)
    max_parallel: int | None = setting(None, "The most runs at a time. By default as many as fit.", at_least=1)
    runs_per_gpu: int = setting(1, "How many runs share a GPU.", at_least=1, at_most=64)
    index: int | None = setting(None, "Train only this combination, counted from 0, as in a SLURM array.", at_least=0)
    dry_run: bool = setting(False, "Check and list the combinations, and train none.")
