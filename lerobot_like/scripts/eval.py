import sys
from pathlib import Path
from typing import Any

from lerobot_like.config import validate
from lerobot_like.config.commands import EvalCommandConfig
from lerobot_like.config.load import resolve_eval
from lerobot_like.config.perturbations import check_perturbations
from lerobot_like.errors import InputError, require_extra
from lerobot_like.scripts.common.command import PRINTING, SOURCES, Job, printing, run_command, take_printing, world_size
from lerobot_like.scripts.common.help import Usage

_SERVED = {"--policy.url=URL": "Or a policy server's address, as ws://HOST:PORT."}

USAGE = Usage(
    flags=[
        ("policy.path=POLICY", "A run, a checkpoint, a pretrained_model folder or a hub id."),
        "policy.url=URL",
        ("env.type=NAME", "The simulator. By default the one that the policy remembers."),
        ("env.task=TASK", "The simulator's task, or several as FIRST,SECOND."),
        "eval.n_episodes",
        "eval.n_videos=N",
        "eval.seed=SEED",
        "eval.instruction=TEXT",
        "eval.image_shift=PIXELS",
        "eval.brightness=SHARE",
        "eval.state_noise=SHARE",
        "eval.action_delay=STEPS",
        ("eval.inference_delay=STEPS", "The steps that pass while each chunk is computed."),
        "ladder=true",
        ("dataset.root=DATASET", "Compare with this dataset's recorded actions, with no simulator."),
        ("dataset.episodes=[0-9]", "Its episodes to score. By default those held out in training, or else all."),
        ("policy.n_action_steps=N", "Actions executed from each chunk. By default as trained."),
        "policy.device=DEVICE",
        "num_processes",
        "output_dir=FOLDER",
    ],
    examples={
        "Score a run's newest checkpoint.": "--policy.path=outputs/first",
        "Replan at every step, on more episodes.": (
            "--policy.path=outputs/first --policy.n_action_steps=1 --eval.n_episodes=200"
        ),
        "Score it on recorded episodes.": "--policy.path=outputs/first --dataset.root=my_dataset",
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    prints = take_printing(flags)
    config = resolve_eval(flags, _resolve_served)
    if prints:
        return printing(config)
    env, path = config.env, config.policy.path
    if path and config.dataset.is_given:
        return _offline_job(config, path)
    if env is None:
        raise InputError(
            "the policy remembers no environment. Name one, as in --env.type=aloha --env.task=TASK, or score it on "
            "recorded episodes with --dataset.root."
        )
    validate.check_fits_env(config.policy, env)
    check_perturbations(config.eval, config.policy, env, config.ladder)
    validate.check_instructions(config.eval, config.policy, env)
    config.eval.seeds("--seed")
    config.backend.resolve(world_size(config.num_processes))
    validate.check_policy_fits_backend(config.policy, config.backend, is_training=False)

    def work() -> None:
        from lerobot_like.evaluation.evaluator import evaluate

        evaluate(config, env, path)

    return Job(work, config.num_processes)


def _resolve_served(asked: dict[str, Any], flags: dict[str, Any]) -> EvalCommandConfig:
    for module in "websockets", "msgpack":
        require_extra("serve", module, "--policy.url")
    from lerobot_like.evaluation.served.config import resolve_served

    return resolve_served(asked, flags)


def _offline_job(config: EvalCommandConfig, path: Path) -> Job:
    validate.check_instructions(config.eval, config.policy, None)
    config.backend.resolve(world_size(config.num_processes))
    validate.check_policy_fits_backend(config.policy, config.backend, is_training=False)

    def work() -> None:
        from lerobot_like.evaluation.offline.evaluator import evaluate_offline

        evaluate_offline(config, path)

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("eval", arguments, EvalCommandConfig, SOURCES | _SERVED | PRINTING, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
