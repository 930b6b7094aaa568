"""What a run learns from its data, kept apart from the config that the user asked for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lerobot_like.config.train import ONLINE_SEEDS, TrainConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.envs.recording import Recording
from lerobot_like.errors import InputError
from lerobot_like.policies import PolicyConfig
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import to_dict


@dataclass(frozen=True)
class Derived:
    output_dir: Path
    dataset_root: str | list[str] | None  # Absolute, so that the run resumes from any directory.
    policy: PolicyConfig  # With its features.
    env: EnvConfig | None  # With the recording's render settings.
    recorded_env: EnvConfig | None
    seen_seeds: tuple[tuple[int, int], ...]  # The spans of episode seeds that are trained on.

    @classmethod
    def of(cls, asked: TrainConfig, output_dir: Path, policy: PolicyConfig, recordings: Sequence[Recording]) -> Self:
        root = asked.dataset.root
        if root:
            roots = [str(location) for location in asked.dataset.locations()]
            root = roots if len(roots) > 1 else roots[0]

        seen_seeds = {*asked.eval.seen_seeds, *(recording.seed_span for recording in recordings)}
        if asked.is_online:
            seen_seeds.add((ONLINE_SEEDS[0], ONLINE_SEEDS[-1]))

        env, recorded_env = asked.env, asked.recorded_env
        if recordings:
            if recorded_env not in (None, recordings[0].env):
                raise InputError(
                    "the dataset was recorded with other --env.* settings than the one that this run was trained on. "
                    "Give that one with --dataset.root, or start a new run from these weights with --policy.path."
                )
            recorded_env = recordings[0].env
            if env:
                _check_shown(env, recordings)
                env = _rendering_as(recorded_env, env)
            if env and len({_appearance(recording.env) for recording in recordings}) > 1:
                found = " and ".join(dict.fromkeys(_appearance(recording.env) for recording in recordings))
                log.warning(f"the datasets were recorded with {found}. Evaluation follows the first.")
        return cls(output_dir, root, policy, env, recorded_env, tuple(sorted(seen_seeds)))

    def applied_to(self, asked: TrainConfig) -> TrainConfig:
        """Return a new config, with nothing left open. It is the one that runs, and that train_config.json holds."""
        return dataclasses.replace(
            asked,
            output_dir=self.output_dir,
            dataset=dataclasses.replace(asked.dataset, root=self.dataset_root),
            policy=self.policy,
            env=self.env,
            recorded_env=self.recorded_env,
            eval=dataclasses.replace(asked.eval, seen_seeds=list(self.seen_seeds)),
        )


def _appearance(env: EnvConfig) -> str:
    settings = to_dict(env)
    return " ".join(f"--env.{name}={settings[name]}" for name in ("type", *env.render_fields) if name in settings)


def _check_shown(env: EnvConfig, recordings: Sequence[Recording]) -> None:
    shown = {task for recording in recordings for task in recording.env.task_names()}
    names = ",".join(dict.fromkeys(recording.env.task for recording in recordings))
    unseen = [task for task in env.task_names() if task not in shown]
    if unseen == env.task_names():
        raise InputError(f"the dataset shows {names}, but the environment is {env.task}. Set --env.task={names}.")
    if unseen:
        log.warning(f"the evaluation includes {', '.join(unseen)}, but the recordings show only {names}.")


def _rendering_as(recorded: EnvConfig, env: EnvConfig) -> EnvConfig:
    """Return `env` with the recording's render settings, since the policy has seen no other images."""
    shared = [name for name in env.render_fields if name in recorded.render_fields]
    changes = {name: getattr(recorded.first_task(), name) for name in shared}
    changes = {name: value for name, value in changes.items() if value != getattr(env.first_task(), name)}
    for name, value in changes.items():
        log.warning(f"evaluation will use --env.{name}={value}, because the dataset was recorded with it.")
    return env.with_settings(**changes) if changes else env
