"""The policies, simulators, optimizers and schedules that only LeRobot has, and what to use instead."""

from typing import Any

from lerobot_like.config.merge import Values, group_in
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.policies import PolicyConfig
from lerobot_like.utils.settings import choice_names

_POLICIES = """cosmos3_edge cosmos3_nano dm05 eo1 evo1 fastwam fineart_vla flux3 g05 gaussian_actor groot lawam
lingbot_va lingbot_vla_v2 longwam molmoact2 multi_task_dit nat_vla pi0 pi05 pi0_fast pi0fast praxis reward_classifier
sac sarm smolvla vla_jepa vqbet wall_oss_05 wall_x xvla"""
_ENVS = """envhub gym_manipulator hil isaaclab_arena libero libero_plus robocasa robocerebra robolab robomme
robotwin unitree_g1_mujoco vlabench xarm"""
_REGISTRIES: dict[str, tuple[Any, list[str]]] = {
    "policy": (PolicyConfig, _POLICIES.split()),
    "env": (EnvConfig, _ENVS.split()),
}

OPTIMIZER_FIX = "Use --optimizer.type=adamw or sgd, with one --optimizer.lr"
SCHEDULE_FIX = (
    "Use --scheduler.type=constant, cosine or linear, with --optimizer.lr as the peak, --scheduler.num_warmup_steps "
    "and --scheduler.num_decay_steps. The last two types end at zero"
)
_SCHEDULES = """cosine_decay_with_warmup frozen_warmup_constant vqbet warmup_stable_decay cosine_with_restarts
polynomial piecewise_constant"""
_TYPES = {
    "optimizer": (("multi_adam", "praxis_adamw", "xvla-adamw"), OPTIMIZER_FIX),
    "scheduler": (tuple(_SCHEDULES.split()), SCHEDULE_FIX),
}


def refuse_missing_models(asked: Values) -> None:
    """Refuse a policy or a simulator of LeRobot's that neither we nor a plug-in have."""
    for group, (registry, theirs) in _REGISTRIES.items():
        name = group_in(asked, group).get("type")
        if name in theirs and name not in (ours := choice_names(registry)):
            without = " --env=null trains without one." if group == "env" else ""
            raise InputError(
                f"LeRobot's --{group}.type={name} is not supported here. Use one of: {', '.join(ours)}; or install a "
                f"plug-in that adds it.{without}"
            )


def refuse_missing_recipes(values: Values, where: str) -> None:
    for group, (theirs, fix) in _TYPES.items():
        for field in "name", "type":  # A schedule from diffusers has a name.
            if (name := group_in(values, group).get(field)) in theirs:
                raise InputError(f"LeRobot's --{group}.{field}={name}{where} is not supported here. {fix}.")


def without_replaced(file: Values, flags: Values) -> Values:
    """Return a file's settings without the groups that `flags` replace, as the refusal of those groups advises."""
    replaced = ["ema"] if "decay" in group_in(flags, "ema") else []
    for group, (theirs, _) in _TYPES.items():
        in_file = group_in(file, group)
        if "type" in group_in(flags, group) and (in_file.get("type") in theirs or in_file.get("name") in theirs):
            replaced.append(group)
    return {name: value for name, value in file.items() if name not in replaced}
