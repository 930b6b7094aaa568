"""Running a checked sweep: one recording, the runs, and the comparison."""

from pathlib import Path

from lerobot_like.comparison.command import NothingToCompare, compare
from lerobot_like.envs.recording import RECORDING_FILE, cached_recording
from lerobot_like.errors import RunError
from lerobot_like.runs.folder import RunFolder
from lerobot_like.sweep import plan, scheduler
from lerobot_like.sweep.config import SweepConfig
from lerobot_like.sweep.plan import PlannedRun
from lerobot_like.sweep.slots import find_slots
from lerobot_like.utils import console
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import to_dict
from lerobot_like.utils.text import plural


def sweep(config: SweepConfig, root: Path, runs: list[PlannedRun], flags: dict[str, str]) -> None:
    if config.dry_run:
        for index, run in enumerate(runs):
            console.echo(f"{index:>3}  {run.folder}{'  (finished)' if run.is_done else ''}")
        return
    chosen = runs if config.index is None else [runs[config.index]]
    pending, failed = [run for run in chosen if not run.is_done], []
    if len(pending) < len(chosen):
        log.info(f"{len(chosen) - len(pending)} of {plural(len(chosen), 'run')} had finished already")
    if pending:
        slots = find_slots([run.config for run in pending], config)
        _record_first(pending)
        plan.write_flags(root, flags)
        each = plural(len(slots[0].gpus), "GPU") if slots[0].gpus else plural(len(slots[0].cores), "core")
        log.info(f"training {plural(len(pending), 'run')} in {root}, {len(slots)} at a time on {each} each")
        failed = scheduler.train_all(pending, slots)

    finished = [run.folder for run in runs if run not in failed and RunFolder(run.folder).holds_run()]
    if finished and config.index is None:
        try:
            compare(finished, config.metric, root)
        except NothingToCompare as reason:
            log.warning(f"there is no comparison: {reason}")
    if failed:
        names = ", ".join(run.folder.name for run in failed)
        raise RunError(f"{len(failed)} of {plural(len(chosen), 'run')} failed: {names}. The same command tries again.")


def _record_first(runs: list[PlannedRun]) -> None:
    """Record each set of demonstrations once, on all cores. Otherwise every run that starts at first would."""
    for config in (run.config for run in runs if run.config.has_dataset and not run.config.dataset.is_given):
        env = config.recorded_env or config.env
        assert env is not None
        if not (cached_recording(env, to_dict(config.record)) / RECORDING_FILE).exists():
            from lerobot_like.backends import open_devices
            from lerobot_like.recording import find_or_record

            find_or_record(env, config.record, open_devices(device="cpu"), config.num_sim_workers)
