import sys
from typing import Any

from lerobot_like import console
from lerobot_like.errors import InputError
from lerobot_like.scripts.command import PRINTING, SOURCES, Job, printing, run_command, take_printing, world_size
from lerobot_like.training import checks
from lerobot_like.training.config import ScoreConfig
from lerobot_like.training.resolve.sources import resolve_score
from lerobot_like.training.run_folder import choose_output_dir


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
        from lerobot_like.backends.device_env import set_arithmetic
        from lerobot_like.backends.factory import watched_devices
        from lerobot_like.policies.storage import restore_policy
        from lerobot_like.training.evaluation import Evaluator

        set_arithmetic(tf32=False, deterministic=False)
        with watched_devices(config.backend, config.policy.device) as devices:
            folder = devices.on_main(
                lambda: choose_output_dir(config.output_dir, "eval", env.task, ("eval_info.json", "videos"))
            )
            env.check_machine(devices.gpu)
            score = Evaluator(env, config.eval, devices).score(restore_policy(config.policy, path))
            assert score is not None  # Only training defers a stop.
            devices.on_main(lambda: score.write(folder))
            console.say(f"{score.summary()}; see {folder}")

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("eval", arguments, ScoreConfig, SOURCES | PRINTING, prepare)


if __name__ == "__main__":
    sys.exit(main())
