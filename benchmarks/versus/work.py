"""The work that is compared. Each function does it once on one side, and returns what it cost: lower is better."""

import statistics

from benchmarks.versus.sides import run

TASK = "AlohaTransferCube-v0"
# Each figure's unit, and the least that LeRobot's cost should be as a multiple of ours.
ROWS = {
    "ACT evaluation, per episode": ("s", 25),
    "Loading, cached": ("ms", 30),
    "Loading, uncached": ("ms", 1.2),
    "Loading, uncached, 2 cameras, 2 moments, 2 workers": ("ms", 1.2),
    **{f"{name} training step": ("s", 1.15) for name in ("ACT", "Diffusion", "TD-MPC")},
    **{f"{name} action": ("s", 1.15) for name in ("Diffusion", "TD-MPC")},
    "Whole short run": ("s", 5),
    "To the first step": ("s", 2),
    "To the first step, empty cache": ("s", 2),
    "--help": ("s", None),
    "A flag error": ("s", None),
    **{f"{name} peak memory": ("GB", 1) for name in ("ACT", "Diffusion", "TD-MPC", "Whole short run's")},
}


def evaluation(side, material, scratch):
    result = side.probe({"": ["evaluation", material / "act", TASK]})[""]
    return {"ACT evaluation, per episode": result["seconds"], "actions": result["actions"]}


def loading(side, material, scratch):
    probes = {
        "Loading, cached": ["loading", material / "aloha", 1000, 1, 0, True],
        "Loading, uncached": ["loading", material / "aloha", 60, 1, 0, False],
        "Loading, uncached, 2 cameras, 2 moments, 2 workers": ["loading", material / "two_cameras", 60, 2, 2, False],
    }
    if side.name == "LeRobot":  # It has no cache.
        del probes["Loading, cached"]
    costs = {name: 1000 * seconds for name, seconds in side.probe(probes).items()}
    return {"Loading, cached": costs["Loading, uncached"]} | costs


def acting(side, material, scratch):
    return side.probe(
        {"Diffusion action": ["acting", material / "diffusion"], "TD-MPC action": ["acting", material / "tdmpc"]}
    )


def _training(name, side, data, policy, batch_size, scratch, n_steps):
    done = side.train(data, policy, batch_size, scratch / "run", "--num_workers=0", stop_after=n_steps)
    step_s = statistics.median(seconds for _, seconds in done.steps[1:])
    return {f"{name} training step": step_s, f"{name} peak memory": done.peak_gb}


def act(side, material, scratch):
    return _training("ACT", side, material / "aloha", material / "act", 8, scratch, 4)


def diffusion(side, material, scratch):
    return _training("Diffusion", side, material / "pusht", material / "diffusion", 64, scratch, 4)


def tdmpc(side, material, scratch):
    return _training("TD-MPC", side, material / "keypoints", material / "tdmpc", 256, scratch, 16)


def starting(side, material, scratch):
    def to_first_step(name):
        given = material / "aloha", material / "act", 1, scratch / name, "--num_workers=0"
        ((ended, seconds),) = side.train(*given, stop_after=1, LEROBOT_LIKE_CACHE=scratch / "cache").steps
        return ended - seconds

    cold = to_first_step("cold")
    return {
        "To the first step, empty cache": cold,
        "To the first step": to_first_step("warm") if side.name == "ours" else cold,
        "--help": run([*side.program(), "--help"]).seconds,
        "A flag error": run([*side.program(), "--stepz=1"], status=2).seconds,
    }


def whole_run(side, material, scratch):
    """From an empty cache: twice over, two steps of ACT, a save and a filmed episode."""
    flags = ["--steps=4", "--save_freq=2", f"--{side.eval_freq}=2", "--eval.n_episodes=1", "--eval.batch_size=1"]
    flags += ["--env.type=aloha", f"--env.task={TASK}", "--num_workers=0"]
    given = material / "aloha", material / "act", 8, scratch / "run"
    done = side.train(*given, *flags, LEROBOT_LIKE_CACHE=scratch / "cache")
    return {"Whole short run": done.seconds, "Whole short run's peak memory": done.peak_gb}


WORK = {each.__name__: each for each in (evaluation, loading, act, diffusion, tdmpc, acting, starting, whole_run)}
