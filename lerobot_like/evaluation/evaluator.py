"""Evaluating a policy in simulation, with the episodes shared among the ranks."""

import itertools
import time
from contextlib import closing, suppress
from pathlib import Path

from lerobot_like.backends.device_env import DeviceEnv, set_arithmetic
from lerobot_like.backends.factory import watched_devices
from lerobot_like.config.commands import EvalCommandConfig
from lerobot_like.config.train import EvalConfig
from lerobot_like.config.validate import check_videos
from lerobot_like.envs import EnvConfig, opengl
from lerobot_like.errors import InputError
from lerobot_like.evaluation import replay
from lerobot_like.evaluation.episode import Episodes
from lerobot_like.evaluation.metrics import EpisodeKey, EpisodeResult, EvalResult
from lerobot_like.evaluation.perturbations import Perturbations
from lerobot_like.evaluation.provenance import describe_policy
from lerobot_like.evaluation.rollout import Rollout, deterministic_kernels
from lerobot_like.evaluation.runner import Interrupted, Runner
from lerobot_like.evaluation.strengths import Rung, ladder, perturbations_of
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.storage import restore_policy
from lerobot_like.runs.folder import EVAL_FILE, RunFolder, choose_output_dir
from lerobot_like.runs.report.page import write_report
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.simulation.simulators import Simulators
from lerobot_like.utils import console, heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.heartbeat import Liveness
from lerobot_like.utils.sentences import listed

_DEFAULT_VIDEOS = 2


class Evaluator:
    """Which episodes share a batch depends on the config alone, so no number of ranks or workers changes a result."""

    def __init__(
        self, env: EnvConfig, config: EvalConfig, devices: DeviceEnv, stop: StopRequest, n_workers: int | None = None
    ) -> None:
        self._env, self._config, self._devices = env, config, devices
        self._seeds = config.seeds()
        simulators = Simulators(env)
        self._n_episodes = len(simulators.tasks) * len(self._seeds)
        self._n_videos = min(self._n_episodes, _count_videos(config, env))
        starts = itertools.product(range(len(simulators.tasks)), range(0, len(self._seeds), config.batch_size))
        self._rollouts = [self._rollout(simulators.tasks, *start) for start in devices.deal(list(starts))]
        for first in self._rollouts[:1]:  # A simulator that fails does so early.
            simulators.reserve(len(first.seeds), first.task)
        log.info(f"evaluation: {env.task}, seeds {self._seeds[0]} to {self._seeds[-1]}{opengl.renderer_note()}")
        self._simulators, self._runner = simulators, Runner(simulators, n_workers, devices, stop)

    def check_sentences(self, policy: Policy) -> None:
        """Refuse now, and not hours in, what a language policy could not be told. Log how it reads new wordings."""
        if (known := policy.known_tasks) is None:
            return
        for instruction in filter(None, map(self._instruction, self._simulators.tasks)):
            known.embed(instruction)
        # The first stands for the others, since making every task's simulator takes long.
        if first := next((rollout for rollout in self._rollouts if not rollout.instruction), None):
            episodes = Episodes(self._simulators, first.seeds)
            try:
                sentence = episodes.start(EpisodeKey(first.task, first.seeds[0]), False, False).instruction
            finally:
                episodes.drop_all()
            if sentence:
                known.embed(sentence)
            elif len(known.sentences) > 1:
                raise InputError(
                    f"{self._simulators.tasks[first.task].task} has no sentence, and the policy must be told which "
                    "task to do. Set --eval.instruction, or --eval.instructions='{TASK: TEXT}' for each. It knows "
                    f"{listed(known.sentences)}."
                )

    def evaluate(self, policy: Policy) -> EvalResult | None:
        """Call it on every rank, with a plain copy of the policy. All get the full result, or None after a stop."""
        started, config = time.perf_counter(), self._config
        perturbations = perturbations_of(config, policy, self._env)
        replays = config.replay_failures and 0 < self._n_videos < self._n_episodes
        rollouts = [each._replace(perturbations=perturbations, keeps_traces=replays) for each in self._rollouts]
        episodes = self._run(policy, rollouts)
        if episodes is None or (replays and not self._replay_failures(episodes)):
            return None
        return EvalResult(self._env, episodes, time.perf_counter() - started)

    def score(self, policy: Policy, perturbations: Perturbations | None) -> EvalResult | None:
        """Evaluate under other perturbations than the config's, and with no videos."""
        started = time.perf_counter()
        episodes = self._run(
            policy, [each._replace(video_seeds=[], perturbations=perturbations) for each in self._rollouts]
        )
        return None if episodes is None else EvalResult(self._env, episodes, time.perf_counter() - started)

    def _rollout(self, tasks: list[EnvConfig], task: int, start: int) -> Rollout:
        """A batch has one task, so a task scores the same alone as among others. The tasks share the videos."""
        config, seeds = self._config, self._seeds[start : start + self._config.batch_size]
        n_videos = len(range(task, self._n_videos, len(tasks)))
        instruction = self._instruction(tasks[task])
        video_seeds = seeds[: max(0, n_videos - start)]
        return Rollout(seeds, video_seeds, config.max_steps(tasks[task]), task=task, instruction=instruction)

    def _instruction(self, task: EnvConfig) -> str | None:
        return (self._config.instructions or {}).get(task.task, self._config.instruction)

    def _run(self, policy: Policy, rollouts: list[Rollout]) -> list[EpisodeResult] | None:
        episodes: list[EpisodeResult] = []
        traced: list[EpisodeResult] = []
        self._devices.place(policy).eval()
        progress = console.Progress("evaluating", len(rollouts), "batches")
        batches = self._runner.run(policy, rollouts)
        activity = heartbeat.activity("evaluating", Liveness.WORK)
        with activity, deterministic_kernels(), progress, suppress(Interrupted), closing(batches):
            for results in batches:
                episodes += results
                traced = replay.keep_traces([*traced, *results], self._n_videos)
                progress.advance()
        episodes = sorted(self._devices.collect(episodes), key=lambda episode: episode.key)
        return episodes if len(episodes) == self._n_episodes else None

    def _replay_failures(self, episodes: list[EpisodeResult]) -> bool:
        """The first episodes were recorded as they ran. Give those videos' places to failures, unless a stop comes."""
        missing = [each for each in replay.most_worth_watching(episodes, self._n_videos) if not each.video]
        if not missing:
            return True
        made = []
        with heartbeat.activity("replaying failures", Liveness.WORK), deterministic_kernels(), suppress(Interrupted):
            for episode in self._devices.deal(missing):
                made.append((episode.key, self._runner.replay(episode)))
                heartbeat.beat()
        videos = dict(self._devices.collect(made))
        if len(videos) < len(missing):
            return False
        for episode in missing:
            episode.video = videos[episode.key]
        if seeds := [str(each.seed) for each in missing if not each.video]:
            log.warning(
                f"the failure of seed {', '.join(seeds)} has no video: {self._env.task} gave another episode for the "
                "same seed and actions. Make it follow from its seed, or set --eval.replay_failures=false."
            )
        recorded = [episode for episode in episodes if episode.video]
        for episode in replay.most_worth_watching(recorded, len(recorded))[self._n_videos :]:
            episode.video = None
        return True


def evaluate(config: EvalCommandConfig, env: EnvConfig, policy_folder: Path | None) -> None:
    """Run the `eval` command on this rank. A policy with no folder is a server's."""
    set_arithmetic(tf32=False, deterministic=False)
    stop = StopRequest()
    with watched_devices(config.backend, config.policy.device, stop) as devices:
        folder = devices.on_main(lambda: choose_output_dir(config.output_dir, "eval", env.task, (EVAL_FILE, "videos")))
        env.check_machine(devices.gpu)
        evaluator = Evaluator(env, config.eval, devices, stop, config.num_sim_workers)
        if policy_folder:
            policy = restore_policy(config.policy, policy_folder)
        else:
            policy = config.policy.make()
            devices.cleanup.callback(policy.reset)  # That closes its connections.
        scored = devices.on_main(lambda: describe_policy(config.policy, policy_folder))
        evaluator.check_sentences(policy)
        result = evaluator.evaluate(policy)
        assert result is not None  # Only training turns a signal into a request.
        for rung in ladder(config.eval, policy, env) if config.ladder else []:
            own = evaluator
            if rung.env is not env:
                with console.muted():  # It would name the task and the seeds again.
                    own = Evaluator(rung.env, config.eval, devices, stop, config.num_sim_workers)
            _add_rung(result, rung, own.score(policy, rung.perturbations))
        devices.on_main(lambda: result.write(folder, scored, config.eval))
        devices.on_main(lambda: _write_report(RunFolder(folder)))
        for line in result.task_summaries():
            log.info(line)
        if stages := result.failure_summary():
            log.info(f"how far the failed episodes got: {stages}")
        log.info(f"{result.summary()}; see {folder}")


def _add_rung(result: EvalResult, rung: Rung, perturbed: EvalResult | None) -> None:
    assert perturbed is not None
    rungs = result.ladder.setdefault(rung.flag, [{"strength": rung.unperturbed, **result.overall()}])
    rungs.append({"strength": rung.strength, **perturbed.overall()})
    log.info(f"--{rung.flag}={rung.strength}: {perturbed.summary()}")


def _write_report(folder: RunFolder) -> None:
    if folder.holds_run() or folder.report.exists():
        log.warning(f"{folder.report} was not written, since that folder holds a run or another report.html.")
        return
    try:
        write_report([folder], folder.report)
    except (InputError, OSError) as error:  # The results are safe, and it only shows them.
        log.warning(f"{folder.report} was not written: {error}")


def _count_videos(config: EvalConfig, env: EnvConfig) -> int:
    check_videos(config, env)
    if config.n_videos is None and (problem := env.video_problem()):
        log.warning(f"there will be no videos, since {problem}")
        return 0
    return _DEFAULT_VIDEOS if config.n_videos is None else config.n_videos
