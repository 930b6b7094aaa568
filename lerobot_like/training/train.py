"""Setting a run up. All that can be refused is refused before the run's folder is touched."""

import contextlib
import copy
import functools

from lerobot_like import console, pulse
from lerobot_like.backends.device_env import DeviceEnv, check_precision, set_arithmetic
from lerobot_like.backends.factory import make_updater, watched_devices
from lerobot_like.backends.updater import UpdateRule
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.stream import Stream
from lerobot_like.errors import InputError, Stopped
from lerobot_like.policies.policy import Policy
from lerobot_like.training import checkpoints, checks, preparation, publishing
from lerobot_like.training.batches import Batches, MixedBatches, StreamedBatches, count_workers
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.evaluation import Evaluator, Score
from lerobot_like.training.loop import run_steps
from lerobot_like.training.meter import Meter
from lerobot_like.training.profiling import Tracer
from lerobot_like.training.resolve.resuming import Start
from lerobot_like.training.run_folder import RunFolder, default_output_dir
from lerobot_like.training.tracker import Tracker
from lerobot_like.training.validation import Validation, Validator
from lerobot_like.training.watch import Watch


def train(config: TrainConfig, start: Start) -> None:
    set_arithmetic(tf32=config.precision == "tf32", deterministic=config.deterministic)
    with watched_devices(config.backend, config.policy.device) as devices:
        train_on(devices, config, start)


def train_on(devices: DeviceEnv, config: TrainConfig, start: Start) -> None:
    """Call it on every rank. It fills in what `config` left open."""
    check_precision(config.precision, devices.device)
    checks.check_split(config.batch_size, devices.world_size * devices.devices_per_process, "devices")
    if len(set(devices.gather(start.checkpoint and start.checkpoint.name))) > 1:
        raise InputError("the hosts do not see the same newest checkpoint. Put --output_dir on a disk that they share.")
    config.output_dir = config.output_dir or devices.on_main(
        lambda: default_output_dir("train", config.job_name or "run")
    )
    run = RunFolder(config.output_dir)
    devices.on_main(lambda: run.check_usable(may_hold_run=start.in_place))
    if config.env and (config.evaluates or config.is_online):
        config.env.check_machine(devices.gpu)
    if config.env and config.evaluates:
        checks.check_videos(config.eval, config.env)
    _announce(config, devices)

    policy, dataset, held_out, experience = preparation.policy_and_data(config, start, devices)
    progress = preparation.progress_so_far(config, start, dataset, devices)
    evaluator = Evaluator(config.env, config.eval, devices) if config.env and config.evaluates else None
    validator = Validator(held_out, config, devices) if held_out else None
    if config.policy.push_to_hub:
        devices.on_main(lambda: publishing.open_repository(config))
    if isinstance(dataset, Dataset):
        dataset.fill_cache(config.policy.input_features, devices.local_rank, devices.local_world_size)
    devices.barrier()  # Hosts may be far apart by now, and the groups that an Updater makes are less patient.

    plain_copy = copy.deepcopy(policy) if evaluator or validator or experience else policy
    state = checkpoints.read_updater_state(start.checkpoint) if start.checkpoint else None
    updater = make_updater(policy, devices, _update_rule(config), state)
    del state

    steps = range(progress.step + 1, config.steps + 1)
    meter = Meter(devices, config, progress.unlogged_totals)
    tracer = Tracer(steps, devices, meter, run.root / "profile")

    def current_policy() -> Policy:
        tracer.finish()
        with pulse.doing("gathering the weights", pulse.Life.SHARED_WORK):
            plain_copy.load_state_dict(updater.weights())
        # What goes to an accelerator is a further copy, whose memory there is freed after use.
        return plain_copy if devices.device.type == "cpu" else copy.deepcopy(plain_copy)

    def evaluate() -> Score | None:
        assert evaluator is not None
        return evaluator.score(current_policy())

    def validate() -> Validation:
        assert validator is not None
        return validator.score(current_policy())

    place = devices.rank, devices.world_size
    if experience:
        refill = functools.partial(experience.play_if_due, current_policy=current_policy)
        batches: Batches = MixedBatches(experience.buffer, refill, dataset, config, *place)
    elif isinstance(dataset, Stream):
        batches = StreamedBatches(dataset, config, *place, count_workers(config, devices))
    else:
        batches = Batches(dataset, config, *place)
    watch, stop_signal = Watch(devices, config), 0
    stream = batches.stream(steps, devices)
    with (
        watch,
        contextlib.closing(stream),
        Tracker(config, run, devices, updater, progress, experience, start) as tracker,
    ):
        # A run that was stopped between a save and its evaluation still owes the evaluation.
        is_owed = start.checkpoint and start.in_place and config.evaluates_at(progress.step)
        if is_owed and not devices.on_main(run.evaluation(progress.step).exists):
            if score := evaluate():
                tracker.log_score(progress.step, score)
            else:
                stop_signal = watch.poll(progress.step, force=True)
        if steps and not stop_signal:
            fed = tracer.over(stream) if config.profile else stream
            with pulse.doing("training", pulse.Life.SHARED_WORK):
                stop_signal = run_steps(config, steps, fed, updater, evaluate, validate, meter, tracker, watch)
    if stop_signal:
        raise Stopped(stop_signal)
    if config.policy.push_to_hub:
        devices.on_main(lambda: publishing.publish(config, run))
    console.say(f"done: {config.steps} steps; see {run.report}")


def _announce(config: TrainConfig, devices: DeviceEnv) -> None:
    n_devices = devices.world_size * devices.devices_per_process
    share = config.batch_size // n_devices
    piece = min(share, config.micro_batch_size or share)
    processes = f"{devices.world_size} process" + "es" * (devices.world_size > 1)
    options = "".join(f", {name}={value}" for name, value in devices.config.own_options().items() if value)
    console.say(f"backend {devices.backend}{options}: {processes} on {devices.device.type}, in {config.precision}")
    console.say(
        f"global batch {config.batch_size} = {processes if n_devices == devices.world_size else f'{n_devices} devices'}"
        f" x {share} samples" + (f", in passes of at most {piece}" if piece < share else "")
    )
    on_cpu = devices.device.type == "cpu"
    checks.warn_of_little_work(config.batch_size, n_devices, devices.local_world_size, on_cpu)


def _update_rule(config: TrainConfig) -> UpdateRule:
    return UpdateRule(
        config.full_optimizer(),
        config.policy.recipe().lr_multipliers,
        config.precision,
        config.micro_batch_size,
        config.compile,
        config.seed,
        config.ema.decay,
        config.cuda_graphs,
    )
