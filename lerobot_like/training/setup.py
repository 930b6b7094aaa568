"""What a run starts from: its data, its policy and, if it resumes, its progress so far."""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from lerobot_like.backends.device_env import DeviceEnv, check_precision
from lerobot_like.backends.updater import UpdateRule
from lerobot_like.config import validate
from lerobot_like.config.derived import Derived
from lerobot_like.config.resume import Start
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.sampling.order import rank_sizes
from lerobot_like.datasets.stream import Stream
from lerobot_like.errors import InputError
from lerobot_like.evaluation.offline import digests
from lerobot_like.fitting import coverage, sources, suitability, tasks, transfer
from lerobot_like.fitting.mirror import with_mirror
from lerobot_like.fitting.relative_actions import with_relative_actions
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.size import within_memory
from lerobot_like.policies.storage import restore_policy
from lerobot_like.runs.folder import RunFolder, default_output_dir
from lerobot_like.training import data
from lerobot_like.training.checkpointer import Progress, read_progress, read_replay
from lerobot_like.training.data_loader import count_workers
from lerobot_like.training.online import Collector
from lerobot_like.utils import seeding
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural


class PreparedRun(NamedTuple):
    config: TrainConfig  # A copy of the one that was asked for, with what was derived from the data.
    policy: Policy
    dataset: Dataset | Stream | None
    held_out: Dataset | None
    collector: Collector | None
    progress: Progress


def prepare_run(asked: TrainConfig, start: Start, devices: DeviceEnv) -> PreparedRun:
    """Open the data and build the policy. Call it on every rank."""
    output_dir = _check_machines(asked, start, devices)
    _announce(asked, devices)

    is_resumed = start.checkpoint is not None
    dataset, held_out = data.open_given(asked, is_resumed) if asked.dataset.is_given else (None, None)
    asked = data.padded_as_recorded(asked, dataset)
    policy_config = data.fit_policy(asked, dataset, is_resumed)
    data.start_caching(dataset, policy_config, devices)
    if not is_resumed:
        policy_config = tasks.with_pinned_encoder(policy_config, devices)
    keeps_stats = bool(start.checkpoint or asked.keep_stats or (asked.policy.path and not asked.has_dataset))
    if not keeps_stats:
        policy_config = dataclasses.replace(policy_config, normalization_eps=None)
    # Building the policy can fail, so it comes before a recording, which takes minutes.
    policy = _initial_policy(policy_config, asked.seed, start, keeps_stats)
    if dataset is None and asked.has_dataset:
        dataset, held_out = data.open_recorded(asked, policy_config, devices, is_resumed)
        if not is_resumed:  # The recording adds the joints' names.
            policy.config = policy_config = sources.remembering(policy_config, asked, dataset.source)
        data.start_caching(dataset, policy_config, devices)
    if dataset:
        data.check_dataset(policy_config, dataset, held_out)
        policy_config = tasks.teach_tasks(policy, dataset, held_out, is_resumed, devices)
        coverage.report_columns(policy_config, asked, dataset.source)
    suitability.check_settings(policy_config, asked, dataset)
    # A run that began without reading a remote dataset's note keeps its environment.
    recordings = data.recordings_of(dataset, local_only=bool(start.checkpoint) and not asked.recorded_env)
    config = Derived.of(asked, output_dir, policy_config, recordings).applied_to(asked)

    collector = Collector(config, devices) if config.is_online else None
    stats = None
    if dataset and not is_resumed:
        stats = dataset.stats(policy_config.features, config.dataset.use_imagenet_stats)
        stats = with_relative_actions(with_mirror(stats, config.dataset), dataset, policy_config, config.dataset)
    if collector and start.checkpoint:
        collector.restore(read_replay(start.checkpoint))
    elif collector and not dataset:
        stats = with_mirror(collector.collect_random_episodes(), config.dataset)
    if stats and not keeps_stats:
        policy.normalizer.set_stats(suitability.usable_stats(stats, policy_config))
    if stats:
        suitability.check_ranges(policy, stats)
        suitability.check_rewards(policy_config, dataset, collector.buffer if collector else None)

    n_trained = sum(parameter.numel() for parameter in policy.parameters() if parameter.requires_grad)
    log.info(f"policy: {n_trained / 1e6:.2f}M parameters, reading {', '.join(policy_config.input_features)}")
    return PreparedRun(config, policy, dataset, held_out, collector, _progress(config, start, dataset, devices))


def fill_cache(dataset: Dataset | Stream | None, config: TrainConfig, devices: DeviceEnv) -> None:
    if isinstance(dataset, Dataset):
        dataset.fill_cache(config.policy.input_features, devices.local_rank, devices.local_world_size)
    devices.barrier()  # Hosts may be far apart by now, and the process groups that an Updater makes time out sooner.


def update_rule(config: TrainConfig) -> UpdateRule:
    return UpdateRule(
        optimizer=config.full_optimizer(),
        lr_multipliers=config.policy.recipe().lr_multipliers,
        precision=config.precision,
        micro_batch_size=config.micro_batch_size,
        compile=config.compile,
        seed=config.seed,
        ema_decay=config.ema.decay,
        cuda_graphs=config.cuda_graphs,
        restores_generators=False,  # So that a plug-in's draws between steps follow from the step too.
    )


def _check_machines(config: TrainConfig, start: Start, devices: DeviceEnv) -> Path:
    """Make the checks that need the devices or the other ranks. Return the run's folder."""
    check_precision(config.precision, devices.device)
    validate.check_split(config.batch_size, devices.world_size * devices.devices_per_process, devices.backend)
    if devices.gpu is not None:
        validate.check_policys_cuda_graphs(config)
    if len(set(devices.gather(start.checkpoint and start.checkpoint.name))) > 1:
        raise InputError("the hosts do not see the same newest checkpoint. Put --output_dir on a disk that they share.")
    output_dir = config.output_dir or devices.on_main(lambda: default_output_dir("train", config.job_name or "run"))
    devices.on_main(lambda: RunFolder(output_dir).check_usable(may_hold_run=start.in_place))
    asks_for_names = sources.needs_names(config.dataset, config.policy) and not config.dataset.is_given
    if config.env and (config.evaluates or config.is_online or asks_for_names):
        config.env.check_machine(devices.gpu)
    if config.env and config.evaluates:
        validate.check_videos(config.eval, config.env)
    return output_dir


def _announce(config: TrainConfig, devices: DeviceEnv) -> None:
    processes = plural(devices.world_size, "process")
    options = "".join(f", {name}={value}" for name, value in devices.config.own_options().items() if value)
    log.info(f"backend {devices.backend}{options}: {processes} on {devices.device.type}, in {config.precision}")

    n_devices = devices.world_size * devices.devices_per_process
    unit = "process" if n_devices == devices.world_size else "device"
    counts = Counter(rank_sizes(config.batch_size, n_devices))
    split = " + ".join(f"{plural(count, unit)} x {plural(size, 'sample')}" for size, count in counts.items())
    if config.micro_batch_size and config.micro_batch_size < max(counts):
        split += f", in micro-batches of at most {config.micro_batch_size}"
    log.info(f"global batch {config.batch_size} = {split}")
    validate.warn_if_inefficient(config.batch_size, n_devices, devices.local_world_size, devices.device.type == "cpu")


def _initial_policy(config: PolicyConfig, seed: int, start: Start, keeps_stats: bool) -> Policy:
    if start.checkpoint:
        return restore_policy(config, start.checkpoint / POLICY_FOLDER)
    if config.path and not transfer.is_needed(config):
        return restore_policy(config, config.path, needs_stats=keeps_stats)
    # The weights are drawn on the CPU, since each kind of device has its own generator.
    torch.default_generator.manual_seed(seeding.derived_seed(seed, seeding.Stream.WEIGHTS))
    with within_memory():
        policy: Policy = config.make()
    if config.path:
        transfer.load_what_fits(policy, keeps_stats)
    else:
        policy.load_pretrained_parts()
    return policy


def _progress(config: TrainConfig, start: Start, dataset: Dataset | Stream | None, devices: DeviceEnv) -> Progress:
    """Return the progress that this run starts from, after checking that it can continue the checkpoint's."""
    n_shards = 1 if config.dataset.weights else devices.world_size  # A weighted stream is the same on any number.
    layout = [n_shards, max(1, count_workers(config, devices)), config.dataset.buffer_size]
    now = Progress(
        step=0,
        steps=config.steps,
        world_size=devices.world_size,
        dataset_fingerprint=dataset.fingerprint() if dataset else None,
        wandb_run_id=None,
        unlogged_totals={},
        stream_layout=layout if config.dataset.streaming else None,
        dataset_signature=dataset.signature() if dataset else None,
    )
    if not start.checkpoint:
        return dataclasses.replace(now, episodes=digests.of_run(config.policy, dataset))
    saved = read_progress(start.checkpoint)
    if saved.step > config.steps or (saved.step == config.steps and not start.in_place):
        raise InputError(
            f"the checkpoint is at step {saved.step}, so --steps={config.steps} leaves nothing to do. Raise it."
        )
    _check_same_dataset(saved, now, dataset.source.name if dataset else "this run")
    log.info(f"resuming after step {saved.step} of {config.steps}, from {start.checkpoint}")
    _warn_of_changes(saved, now, config)
    now = dataclasses.replace(now, episodes=saved.episodes or digests.of_run(config.policy, dataset))
    return dataclasses.replace(
        now, step=saved.step, wandb_run_id=saved.wandb_run_id, unlogged_totals=saved.unlogged_totals
    )


def _check_same_dataset(saved: Progress, now: Progress, name: str) -> None:
    changes = []
    if now.dataset_signature and saved.dataset_signature:
        changes = now.dataset_signature.changes_since(saved.dataset_signature)
    if changes or saved.dataset_fingerprint != now.dataset_fingerprint:
        raise InputError(
            f"the dataset in {name} is not the one that this run was trained on: "
            f"{'; '.join(changes) or 'its episodes differ'}. Give that one with --dataset.root, or start a new run "
            "from these weights with --policy.path."
        )


def _warn_of_changes(saved: Progress, now: Progress, config: TrainConfig) -> None:
    if saved.world_size != now.world_size:
        log.info(f"the number of processes was {saved.world_size}, so the run will not be the same bit for bit")
    if saved.stream_layout != now.stream_layout:
        log.warning(
            "the processes, workers or --dataset.buffer_size have changed, so the stream is sharded differently: in "
            "this epoch, some frames will come twice and some not at all."
        )
    scheduler = config.full_scheduler()
    if saved.steps != now.steps and scheduler.type != "constant" and not scheduler.num_decay_steps:
        log.warning(
            f"the {scheduler.type} schedule now ends at step {now.steps}, not {saved.steps}, so the learning "
            "rate jumps."
        )
