"""The workloads. Each function runs one of them once on one side, and returns its costs: lower is better."""

import statistics

from benchmarks.versus.sides import run

TASK = "AlohaTransferCube-v0"
# Each figure's unit, and its target: the smallest acceptable ratio of LeRobot's cost to ours.
ROWS = {
    "ACT evaluation, per episode": ("s", 25),
    "Loading, cached": ("ms", 30),
    "Loading, uncached": ("ms", 1.2),
    "Loading, uncached, 2 cameras, 2 observation steps, 2 workers": ("ms", 1.2),
    **{f"{name} training step": ("s", 1.15) for name in ("ACT", "Diffusion", "TD-MPC")},
    **{f"{name} action": ("s", 1.15) for name in ("Diffusion", "TD-MPC")},
    **{f"{name} chunk, ours from ONNX": ("s", 1.5) for name in ("ACT", "Diffusion")},
    "Short run": ("s", 5),
    "To the first step": ("s", 2),
    "To the first step, empty cache": ("s", 2),
    "--help": ("s", None),
    "A flag error": ("s", None),
    **{f"{name} peak memory": ("GB", 1) for name in ("ACT", "Diffusion", "TD-MPC", "Short run")},
}


def evaluation(side, material, scratch):
    result = side.probe({"": ["evaluation", material / "act", TASK]})[""]
    return {"ACT evaluation, per episode": result["seconds"], "actions": result["actions"]}


def loading(side, material, scratch):
    probes = {
        "Loading, cached": ["loading", material / "aloha", 1000, 1, 0, True],
        "Loading, uncached": ["loading", material / "aloha", 60, 1, 0, False],
        "Loading, uncached, 2 cameras, 2 observation steps, 2 workers": [
            "loading",
            material / "two_cameras",
            60,
            2,
            2,
            False,
        ],
    }
    if side.name == "LeRobot":  # It has no cache.
        del probes["Loading, cached"]
    costs = {name: 1000 * seconds for name, seconds in side.probe(probes).items()}
    return {"Loading, cached": costs["Loading, uncached"]} | costs


def inference(side, material, scratch):
    return side.probe(
        {"Diffusion action": ["inference", material / "diffusion"], "TD-MPC action": ["inference", material / "tdmpc"]}
    )


def _exported(name, side, policy):
    exported = policy.with_name(f"{policy.name}-onnx")
    if side.name == "ours" and not exported.exists():
        run([side.program()[0], "export", "--format=onnx", f"--policy.path={policy}", f"--output_dir={exported}"])
    probe = ["exported_inference", exported] if side.name == "ours" else ["inference", policy]
    return side.probe({f"{name} chunk, ours from ONNX": probe})


def act_onnx(side, material, scratch):
    return _exported("ACT", side, material / "act")


def diffusion_onnx(side, material, scratch):
    return _exported("Diffusion", side, material / "diffusion")


def _training(name, side, data, policy, batch_size, scratch, n_steps):
    result = side.train(data, policy, batch_size, scratch / "run", "--num_workers=0", stop_after=n_steps)
    step_s = statistics.median(seconds for _, seconds in result.steps[1:])
    return {f"{name} training step": step_s, f"{name} peak memory": result.peak_gb}


def act(side, material, scratch):
    return _training("ACT", side, material / "aloha", material / "act", 8, scratch, 4)


def diffusion(side, material, scratch):
    return _training("Diffusion", side, material / "pusht", material / "diffusion", 64, scratch, 4)


def tdmpc(side, material, scratch):
    return _training("TD-MPC", side, material / "keypoints", material / "tdmpc", 256, scratch, 16)


def startup(side, material, scratch):
    def to_first_step(name):
        arguments = material / "aloha", material / "act", 1, scratch / name, "--num_workers=0"
        ((ended, seconds),) = side.train(*arguments, stop_after=1, LEROBOT_LIKE_CACHE=scratch / "cache").steps
        return ended - seconds

    cold = to_first_step("cold")
    return {
        "To the first step, empty cache": cold,
        "To the first step": to_first_step("warm") if side.name == "ours" else cold,
        "--help": run([*side.program(), "--help"]).seconds,
        "A flag error": run([*side.program(), "--stepz=1"], status=2).seconds,
    }


def short_run(side, material, scratch):
    """From an empty cache, run two rounds of two ACT steps, a checkpoint and an episode with a video."""
    flags = ["--steps=4", "--save_freq=2", f"--{side.eval_freq}=2", "--eval.n_episodes=1", "--eval.batch_size=1"]
    flags += ["--env.type=aloha", f"--env.task={TASK}", "--num_workers=0"]
    arguments = material / "aloha", material / "act", 8, scratch / "run"
    result = side.train(*arguments, *flags, LEROBOT_LIKE_CACHE=scratch / "cache")
    return {"Short run": result.seconds, "Short run peak memory": result.peak_gb}


_ALL = evaluation, loading, act, diffusion, tdmpc, inference, act_onnx, diffusion_onnx, startup, short_run
WORK = {each.__name__: each for each in _ALL}
