import sys
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.scripts.command import PRINTING, SOURCES, Job, printing, run_command, take_printing, world_size
from lerobot_like.training import checks
from lerobot_like.training.config import ScoreConfig
from lerobot_like.training.resolve.sources import resolve_score


def prepare(flags: dict[str, Any]) -> Job:
    prints = take_printing(flags)
    config = resolve_score(flags)
    if prints:
        return printing(config)
    env, path = config.env, config.policy.path
    if env is None or path is None:
        raise InputError("the policy remembers no environment. Name one, as in --env.type=aloha --env.task=TASK.")
    checks.check_fits_env(config.policy, env)
    config.eval.seeds("--seed")
    config.backend.resolve(world_size(config.num_processes))
    checks.check_policy_fits_backend(config.policy, config.backend, is_training=False)

    def work() -> None:
        from lerobot_like.training.evaluation import evaluate

        evaluate(config, env, path)

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("eval", arguments, ScoreConfig, SOURCES | PRINTING, prepare)


if __name__ == "__main__":
    sys.exit(main())
