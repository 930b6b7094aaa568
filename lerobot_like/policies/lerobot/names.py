"""The mapping from our tensor names to LeRobot's. Exporting applies it, and loading inverts it."""

import re
from collections.abc import Callable
from typing import Any

from lerobot_like.features import ENV_STATE, STATE
from lerobot_like.policies.policy import Policy
from lerobot_like.utils.settings import to_dict

Rules = list[tuple[str, str | Callable[[re.Match], str]]]  # Regex substitutions, all applied in order.


def lerobot_names(policy: Policy) -> dict[str, str]:
    """Return LeRobot's name for each tensor of `policy`, except the normalization statistics."""
    make_rules = {"diffusion": _diffusion_rules, "tdmpc": _tdmpc_rules}.get(to_dict(policy.config)["type"])
    rules = make_rules(policy) if make_rules else []  # ACT's names are already LeRobot's.
    names = {name: name for name in policy.state_dict() if not name.startswith("normalizer.")}
    for pattern, replacement in rules:
        names = {ours: re.sub(pattern, replacement, theirs) for ours, theirs in names.items()}
    return names


def _diffusion_rules(policy: Any) -> Rules:
    has_encoder_per_camera = policy.config.use_separate_rgb_encoder_per_camera
    return [
        (r"\.backbone\.conv1\.", ".backbone.0."),
        (r"\.backbone\.bn1\.", ".backbone.1."),
        (r"\.backbone\.layer(\d)\.", lambda match: f".backbone.{int(match[1]) + 3}."),
        (r"\.heatmaps\.", ".pool.nets."),
        (r"^encoders\.(\d+)\.", r"rgb_encoder.\1." if has_encoder_per_camera else "rgb_encoder."),
        (r"^unet\.level_mlp\.(\d)\.", lambda match: f"unet.diffusion_step_encoder.{int(match[1]) + 1}."),
        (r"^(unet\..*\.conv\d)\.", r"\1.block."),
        (r"^unet\.(down|up)\.(\d+)\.blocks\.", r"unet.\1_modules.\2."),
        (r"^unet\.halve\.(\d+)\.", r"unet.down_modules.\1.2."),
        (r"^unet\.stretch\.(\d+)\.", r"unet.up_modules.\1.2."),
        (r"^unet\.bottom\.blocks\.", "unet.mid_modules."),
        (r"\.film\.", ".cond_encoder.1."),
        (r"\.shortcut\.", ".residual_conv."),
        (r"^unet\.head\.0\.", "unet.final_conv.0.block."),
        (r"^unet\.head\.", "unet.final_conv."),
        (r"^", "diffusion."),
    ]


def _tdmpc_rules(policy: Any) -> Rules:
    encoders = [{STATE: "state", ENV_STATE: "env_state"}.get(key, "image") for key in policy.model.input_keys]
    heads = {"dynamics": "dynamics", "reward_head": "reward", "policy_head": "pi", "q_heads": "Qs", "value_head": "V"}
    return [
        (r"\.encoders\.(\d+)\.(layers\.)?", lambda match: f"._encoder.{encoders[int(match[1])]}_enc_layers."),
        (rf"\.({'|'.join(heads)})\.", lambda match: f"._{heads[match[1]]}."),
    ]
