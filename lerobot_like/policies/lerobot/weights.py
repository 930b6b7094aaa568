"""Converting the tensors of a LeRobot checkpoint into our state dict."""

from pathlib import Path

import torch

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Batch, Stats
from lerobot_like.policies.common.normalizer import STATS_OF
from lerobot_like.policies.lerobot.config import stats_files
from lerobot_like.policies.lerobot.names import lerobot_names
from lerobot_like.policies.policy import Policy
from lerobot_like.utils.tensors import read_tensors

_STATS_PREFIXES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")


def convert_weights(policy: Policy, saved: Batch, folder: Path, needs_stats: bool) -> Batch:
    """Return `saved` under our names, and set the policy's statistics if it needs them.

    An unknown tensor keeps its name, so that the caller can report it.
    """
    if needs_stats:
        policy.normalizer.set_stats(_read_stats(policy, saved, folder))
    our_names = {theirs: ours for ours, theirs in lerobot_names(policy).items()}
    weights = {f"normalizer.{name}": tensor for name, tensor in policy.normalizer.state_dict().items()}
    for name, tensor in saved.items():
        name = name.replace("._orig_mod.", ".")  # torch.compile adds this to a module's name.
        if not name.startswith(_STATS_PREFIXES) and not name.endswith(".pos_grid"):  # We compute that grid.
            weights[our_names.get(name, name)] = tensor
    return weights


def _read_stats(policy: Policy, saved: Batch, folder: Path) -> Stats:
    files = stats_files(folder)
    if files:
        input_stats, action_stats = (read_tensors(path) if path else {} for path in files)
    else:
        input_stats = action_stats = saved
    stats: Stats = {}
    for key, mode in policy.normalizer.modes.items():
        source = action_stats if key == ACTION else input_stats
        module = "unnormalize_outputs" if key == ACTION else "normalize_inputs"
        prefix = key if files else f"{module}.buffer_{key.replace('.', '_')}"
        for name in STATS_OF[mode]:
            values = source.get(f"{prefix}.{name}")
            buffer = policy.normalizer.stats(key)[name]
            # LeRobot fills statistics that were never set with infinity.
            if values is None or values.numel() not in (1, buffer.numel()) or not values.isfinite().all():
                raise InputError(
                    f"{folder} has no usable {name} for {key}, which its {mode} normalization needs, and "
                    "statistics cannot be guessed. Copy or download all of the checkpoint's files again."
                )
            values = values.to(torch.float32).flatten().expand(buffer.numel())
            stats.setdefault(key, {})[name] = values.reshape(buffer.shape).numpy()
    return stats
