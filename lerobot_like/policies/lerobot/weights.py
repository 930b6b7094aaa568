"""The tensors of a LeRobot checkpoint, under our names."""

from pathlib import Path

import torch

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, Batch, Stats
from lerobot_like.policies.lerobot.config import stats_files
from lerobot_like.policies.lerobot.names import lerobot_names
from lerobot_like.policies.normalizer import STATS_OF
from lerobot_like.policies.policy import Policy
from lerobot_like.tensors import read_tensors

_STATS_PREFIXES = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")


def as_our_weights(policy: Policy, theirs: Batch, folder: Path, needs_stats: bool) -> Batch:
    """Also sets the policy's statistics. A tensor with no place here keeps its name, for the caller to report."""
    if needs_stats:
        policy.normalizer.set_stats(_stats(policy, theirs, folder))
    ours = {theirs: ours for ours, theirs in lerobot_names(policy).items()}
    weights = {f"normalizer.{name}": tensor for name, tensor in policy.normalizer.state_dict().items()}
    for name, tensor in theirs.items():
        name = name.replace("._orig_mod.", ".")  # torch.compile's mark.
        if not name.startswith(_STATS_PREFIXES) and not name.endswith(".pos_grid"):  # We compute that grid.
            weights[ours.get(name, name)] = tensor
    return weights


def _stats(policy: Policy, weights: Batch, folder: Path) -> Stats:
    files = stats_files(folder)
    inputs, outputs = (read_tensors(path) if path else {} for path in files) if files else (weights, weights)
    stats: Stats = {}
    for key, mode in policy.normalizer.modes.items():
        module = "unnormalize_outputs" if key == ACTION else "normalize_inputs"
        prefix = key if files else f"{module}.buffer_{key.replace('.', '_')}"
        for name in STATS_OF[mode]:
            values = (outputs if key == ACTION else inputs).get(f"{prefix}.{name}")
            place = policy.normalizer.stats(key)[name]
            # LeRobot fills statistics that it never got with infinity.
            if values is None or values.numel() not in (1, place.numel()) or not values.isfinite().all():
                raise InputError(
                    f"{folder} has no usable {name} for {key}, which its {mode} normalisation needs, and "
                    "statistics cannot be guessed. Copy or download all of the checkpoint's files again."
                )
            stats.setdefault(key, {})[name] = (
                values.to(torch.float32).flatten().expand(place.numel()).reshape(place.shape).numpy()
            )
    return stats
