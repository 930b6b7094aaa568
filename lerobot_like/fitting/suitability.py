"""Settings that do not suit the data, and that would ruin a run without an error."""

import math

import numpy as np
import torch

from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.dataset import Dataset, Rows
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.datasets.statistics import column_stats
from lerobot_like.datasets.stream import Stream
from lerobot_like.features import ACTION, REWARD, Stats, camera_keys
from lerobot_like.policies import DiffusionConfig, PolicyConfig, TDMPCConfig
from lerobot_like.policies.common.normalizer import STATS_OF, is_negligible
from lerobot_like.policies.denoising.config import DenoisingConfig
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.tdmpc.layers import symexp
from lerobot_like.policies.timm_backbone.config import BackboneConfig, TimmModel
from lerobot_like.policies.timm_backbone.registry import image_stats
from lerobot_like.utils.columns import is_unchanged, list_names
from lerobot_like.utils.console import log

_RATE_TOLERANCE = 0.01
_MIN_DEFAULT_CROP_SHARE = 0.5  # Of an image's area. The published recipe keeps 77%.
_MIN_CHOSEN_CROP_SHARE = 0.2
_MIN_QUANTILE_SHARE = 0.02  # Of a dimension's full range.
_MAX_UNNORMALIZED = 50
_CLIP_TOLERANCE = 1.05


def check_settings(policy: PolicyConfig, config: TrainConfig, dataset: Rows | None) -> None:
    """Warn of what can be told before the statistics are known. `config` still has what a fine-tune inherits."""
    if isinstance(policy, DenoisingConfig):
        _check_crop(policy)
        for name in policy.unused_sizes():
            log.warning(f"--policy.{name} is unused with --policy.denoiser={policy.denoiser}.")
    if dataset and (n_samples := dataset.sample_counts(policy.skipped_last_rows()).sum()) < len(dataset) / 2:
        log.warning(
            f"only {n_samples} of {len(dataset)} frames start a sample, because the episodes are short. Lower "
            "--policy.drop_n_last_frames."
        )
    now, before = policy.trained_on, config.policy.trained_on
    if now and before and policy.path:
        if _rates_differ(now.fps, before.fps):
            log.warning(
                f"the policy was trained at {before.fps:g} Hz, but this data runs at {now.fps:g} Hz, so it has to "
                f"learn a new pace. Run the result at {now.fps:g} Hz."
            )
        for key in policy.features:
            _check_names(key, before.names.get(key), now.names.get(key))
    if now and config.env:
        if config.env.states_fps and _rates_differ(now.fps, config.env.fps):
            log.warning(f"the data runs at {now.fps:g} Hz, but the environment at {config.env.fps:g} Hz.")
        if ACTION in now.parts and not is_unchanged(ACTION, now.parts[ACTION], now.recorded):
            log.warning(
                f"the environment is sent the action as it is built, from {', '.join(now.columns[ACTION])}. Check "
                "that it takes that order."
            )


def usable_stats(stats: Stats, policy: PolicyConfig) -> Stats:
    """Return `stats`, with the full range in place of quantiles that would hold a varying dimension constant.

    A timm backbone's images get the statistics that it was made for.
    """
    stats = dict(stats)
    if isinstance(policy, BackboneConfig) and isinstance(model := policy.backbone, TimmModel):
        stats |= {key: stats[key] | image_stats(model) for key in camera_keys(policy.input_features)}
    for key, feature in policy.features.items():
        mode = policy.normalization_mapping[feature.type]
        if feature.type == "VISUAL" or not mode.startswith("QUANTILE"):
            continue
        low, high = STATS_OF[mode]
        own = stats[key]
        is_frozen = _is_constant(own[low], own[high]) & ~_is_constant(own["min"], own["max"])
        is_narrow = ~_is_constant(own[low], own[high])
        is_narrow &= own[high] - own[low] < _MIN_QUANTILE_SHARE * (own["max"] - own["min"])
        if is_frozen.any():
            log.warning(
                f"{_dimensions(policy, key, is_frozen)} changes so rarely that its {low} and {high} are equal, so it "
                "is normalized by its minimum and maximum instead."
            )
            bounds = {low: np.where(is_frozen, own["min"], own[low]), high: np.where(is_frozen, own["max"], own[high])}
            stats[key] = own | bounds
        if is_narrow.any():
            log.warning(
                f"{_dimensions(policy, key, is_narrow)} has rare values far outside its {low} and {high}, which the "
                f"policy can hardly learn. If they matter, use --policy.normalization_mapping.{feature.type}=MIN_MAX."
            )
    return stats


def check_ranges(policy: Policy, stats: Stats) -> None:
    """Warn if the policy's normalization, whether new or kept, cannot cover the values that the data has."""
    config, normalizer = policy.config, policy.normalizer
    for key, feature in config.features.items():
        if feature.type == "VISUAL":
            continue
        low, high = stats[key]["min"], stats[key]["max"]
        mode, fix = normalizer.modes[key], f"--policy.normalization_mapping.{feature.type}=MIN_MAX"
        reach = normalizer.normalize(key, torch.as_tensor(np.stack([low, high]))).abs().amax(0).numpy()
        if mode == "IDENTITY" and reach.max() > _MAX_UNNORMALIZED:
            log.warning(f"{key} reaches {reach.max():.3g} and is not normalized, which slows learning. Use {fix}.")
        if key != ACTION:
            continue
        if mode != "IDENTITY" and (is_frozen := normalizer.is_constant(key).numpy() & ~_is_constant(low, high)).any():
            log.warning(
                f"{_dimensions(config, key, is_frozen)} varies in this data, but is constant in the policy's "
                f"statistics, so the policy can never move it. Drop any --keep_stats, or use {fix}."
            )
        limit = config.clip_sample_range if isinstance(config, DiffusionConfig) and config.clip_sample else math.inf
        if (is_clipped := reach > _CLIP_TOLERANCE * limit).any() and mode != "QUANTILES":  # It gives up 2% by design.
            log.warning(
                f"{_dimensions(config, key, is_clipped)} reaches {reach.max():.3g} after normalization, but the policy "
                f"clips it at {limit:g}. Set --policy.clip_sample=false, or use {fix} with the data's own statistics."
            )


def check_rewards(policy: PolicyConfig, dataset: Dataset | Stream | None, replay: ReplayBuffer | None) -> None:
    """Warn if TD-MPC's bins would clip the rewards that it starts from, or their discounted sums."""
    if not isinstance(policy, TDMPCConfig) or not policy.num_bins:
        return
    if dataset:
        in_memory = dataset.subset if isinstance(dataset, Stream) else dataset
        stats = in_memory.stats([REWARD], use_imagenet_stats=False)[REWARD]
    else:
        assert replay is not None
        stats = column_stats(replay.column(REWARD))
    low, high = stats["min"].min(), stats["max"].max()
    first, last = symexp(torch.tensor([policy.vmin, policy.vmax])).tolist()
    # A value is at most a reward over 1 - discount. Undiscounted values have no such bound.
    n_steps = 1 / (1 - policy.discount) if policy.discount < 1 else 1
    if min(low, low * n_steps) < first or max(high, high * n_steps) > last:
        log.warning(
            f"the policy clips rewards and values to its bins, from {first:.3g} to {last:.3g}. That is too narrow for "
            f"rewards from {low:.3g} to {high:.3g} at --policy.discount={policy.discount}. Widen the bins, as with "
            "--policy.vmin=-10 --policy.vmax=10."
        )


def _check_crop(policy: DenoisingConfig) -> None:
    if policy.resize_shape:  # Its crop is given as a share.
        return
    is_default = policy.crop_shape == type(policy).crop_shape
    for key in camera_keys(policy.input_features):
        size, crop = policy.image_sizes(key)
        share = math.prod(crop) / math.prod(size)
        if share < (_MIN_DEFAULT_CROP_SHARE if is_default else _MIN_CHOSEN_CROP_SHARE):
            height, width = (side * 7 // 8 for side in size)
            log.warning(
                f"the crop of {crop[0]}x{crop[1]} shows the policy only {share:.0%} of {key}, which is "
                f"{size[0]}x{size[1]}. Set --policy.crop_shape=[{height},{width}] or null, or --dataset.resize."
            )


def _check_names(key: str, before: list[str] | None, now: list[str] | None) -> None:
    if not before or not now or before == now:
        return
    problem = f"the policy was trained with {key} as ({list_names(before)}), but this data has ({list_names(now)})"
    if sorted(before) == sorted(now):
        log.warning(
            f"{problem}. The data's order is used, so the weights start out mixed up. To keep the policy's order, "
            f"list the names in it with --dataset.columns, as in {key}[{before[0]}, ...]."
        )
    else:
        log.warning(f"{problem}. They are matched by position: check that they mean the same.")


def _rates_differ(first: float, second: float) -> bool:
    return not math.isclose(first, second, rel_tol=_RATE_TOLERANCE)


def _is_constant(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return is_negligible(torch.as_tensor((high - low) / 2), torch.as_tensor((high + low) / 2)).numpy()


def _dimensions(policy: PolicyConfig, key: str, mask: np.ndarray) -> str:
    """Name some of a feature's dimensions as --dataset.columns would."""
    names = policy.trained_on.names.get(key) if policy.trained_on else None
    return f"{key}[{list_names([names[index] if names else str(index) for index in np.flatnonzero(mask)])}]"
