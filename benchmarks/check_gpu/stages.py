"""The stages of the check. Each is one command, and a way to read its results, even if it was cut short."""

import collections
import json

from benchmarks import gpu
from lerobot_like.envs import opengl


class Stage:
    name: str
    ends_by: float  # As a share of the whole time limit. What a stage leaves goes to the next.

    def __init__(self, device, folder):
        self.device, self.folder = device, folder

    def arguments(self, seconds):
        """Return Python's arguments, for a run of at most `seconds`."""
        raise NotImplementedError

    def results(self, output):
        raise NotImplementedError

    def problem(self, results):
        """Say what is wrong with the results of a command that has succeeded, if anything is."""


class Doctor(Stage):
    name, ends_by = "doctor", 0.18

    def arguments(self, seconds):
        return ["-m", "lerobot_like.scripts.doctor"]

    def results(self, output):
        return {"lines": [line for line in output.splitlines() if line.startswith(("yes  ", "no   "))]}

    def problem(self, results):
        fatal = ("no   cuda", "no   an all-reduce")
        return next((line for line in results["lines"] if line.lower().startswith(fatal)), None)


class Tests(Stage):
    name, ends_by = "tests", 0.55

    def arguments(self, seconds):
        plugins = ["-p", "no:cacheprovider", "-p", "benchmarks.check_gpu.pytest_plugin"]
        files = [f"--outcomes={self.folder}/outcomes.jsonl", f"--basetemp={self.folder}/pytest"]
        printing = ["-q", "--tb=short", "--show-capture=no", "--durations=10"]
        return ["-m", "pytest", *printing, *plugins, *files, "tests/integration/test_gpu.py"]

    def results(self, output):
        rows = read_json_lines(self.folder / "outcomes.jsonl")
        return {
            "passed": [row["test"] for row in rows if row["outcome"] == "passed"],
            "failed": {row["test"]: row["message"] for row in rows if row["outcome"] == "failed"},
            "skipped": collections.Counter(row["message"] for row in rows if row["outcome"] == "skipped"),
        }

    def problem(self, results):
        return None if results["passed"] else "no test ran"


class Training(Stage):
    """The quickstart, shortened: record demonstrations, train on them, and evaluate."""

    name, ends_by = "training", 0.70

    def arguments(self, seconds):
        steps, n_demonstrations, n_episodes = (120, 2, 2) if self.device == "cpu" else (1500, 12, 10)
        flags = ["--preset=quickstart", "--num_processes=1", f"--policy.device={self.device}"]
        flags += [f"--steps={steps}", f"--log_freq={steps // 10}", f"--scheduler.num_warmup_steps={steps // 20}"]
        flags += [f"--record.n_episodes={n_demonstrations}", f"--eval.n_episodes={n_episodes}"]
        if opengl.find().problem:
            flags += ["--env.obs_type=environment_state_agent_pos", "--eval.n_videos=0"]
        return ["-m", "lerobot_like.scripts.train", *flags, f"--output_dir={self.folder}/run"]

    def results(self, output):
        run, no_opengl = self.folder / "run", opengl.find().problem
        evaluations = [json.loads(path.read_text())["overall"] for path in run.glob("eval/[0-9]*/eval_info.json")]
        return {
            "observations": f"state, since {no_opengl}" if no_opengl else "pixels",
            "devices": json.loads((run / "run.json").read_text())["devices"] if (run / "run.json").exists() else [],
            "metrics": read_json_lines(run / "metrics.jsonl"),
            "evaluation": evaluations[0] if evaluations else None,
        }

    def problem(self, results):
        first, last = results["metrics"][0]["loss"], results["metrics"][-1]["loss"]
        if not last < first / 2:
            return f"the loss went from {first:.3g} to {last:.3g}, and should have halved"
        return None if results["evaluation"] else "there was no evaluation"


class Benchmark(Stage):
    name, ends_by = "benchmark", 0.99
    _START_AND_EXIT_S = 15

    def arguments(self, seconds):
        flags = [f"--seconds={seconds - self._START_AND_EXIT_S:.0f}", f"--results={self.folder}/results.jsonl"]
        return ["-m", "benchmarks.gpu", *flags, *(["--rehearse"] if self.device == "cpu" else [])]

    def results(self, output):
        return {"loops": gpu.read_results(self.folder / "results.jsonl")}


STAGES = [Doctor, Tests, Training, Benchmark]


def read_json_lines(path):
    """Leave out a last line that a kill has cut."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
