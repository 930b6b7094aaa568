"""What a run starts from: its policy, its data and, for a resumed one, its progress so far."""

import torch

from lerobot_like import console, seeding
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.stream import Stream
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.size import within_memory
from lerobot_like.policies.storage import restore_policy
from lerobot_like.training import checkpoints, data
from lerobot_like.training.batches import count_workers
from lerobot_like.training.checkpoints import Progress
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.online import Experience
from lerobot_like.training.resolve.resuming import Start


def policy_and_data(
    config: TrainConfig, start: Start, devices: DeviceEnv
) -> tuple[Policy, Dataset | Stream | None, Dataset | None, Experience | None]:
    dataset, held_out = data.open_given(config) if config.dataset.is_given else (None, None)
    data.fit_policy(config, dataset)
    data.start_caching(config, dataset, devices)
    takes_stats = not start.checkpoint and not (config.keep_stats or (config.policy.path and not config.has_dataset))
    if takes_stats:
        config.policy.normalization_eps = None
    policy = _initial_policy(config, start, takes_stats)  # Before a recording, which takes minutes, since it can fail.
    if dataset is None and config.has_dataset:
        dataset, held_out = data.open_recorded(config, devices)
        data.start_caching(config, dataset, devices)

    experience = Experience(config, devices) if config.is_online else None
    stats = None
    if dataset:
        data.check_dataset(config, dataset, held_out)
        stats = dataset.stats(config.policy.features, config.dataset.use_imagenet_stats) if takes_stats else None
    if experience and start.checkpoint:
        experience.restore(checkpoints.read_replay(start.checkpoint))
    elif experience and not dataset:
        stats = experience.start_at_random()
    if stats and takes_stats:
        policy.normalizer.set_stats(stats)

    size = sum(parameter.numel() for parameter in policy.parameters() if parameter.requires_grad)
    console.say(f"policy: {size / 1e6:.2f}M parameters, reading {', '.join(config.policy.input_features)}")
    return policy, dataset, held_out, experience


def _initial_policy(config: TrainConfig, start: Start, takes_stats: bool) -> Policy:
    if start.checkpoint:
        return restore_policy(config.policy, start.checkpoint / POLICY_FOLDER)
    if config.policy.path:
        return restore_policy(config.policy, config.policy.path, needs_stats=not takes_stats)
    # On the CPU, since each kind of device has its own generator.
    torch.default_generator.manual_seed(seeding.derived_seed(config.seed, seeding.Stream.WEIGHTS))
    with within_memory():
        policy = config.policy.make()
    policy.load_pretrained_parts()
    return policy


def progress_so_far(
    config: TrainConfig, start: Start, dataset: Dataset | Stream | None, devices: DeviceEnv
) -> Progress:
    fingerprint, signature = (dataset.fingerprint(), dataset.signature()) if dataset else (None, None)
    layout = None
    if config.dataset.streaming:
        layout = [devices.world_size, max(1, count_workers(config, devices)), config.dataset.buffer_size]
    if not start.checkpoint:
        return Progress(0, config.steps, devices.world_size, fingerprint, None, {}, layout, signature)
    progress = checkpoints.read_progress(start.checkpoint)
    if progress.step > config.steps or (progress.step == config.steps and not start.in_place):
        raise InputError(
            f"the checkpoint is at step {progress.step}, so --steps={config.steps} leaves nothing to do. Raise it."
        )
    changes = signature.changes_since(progress.dataset_signature) if signature and progress.dataset_signature else []
    if changes or progress.dataset_fingerprint != fingerprint:
        raise InputError(
            f"the dataset in {dataset and dataset.source.name} is not the one that this run was trained on: "
            f"{'; '.join(changes) or 'its episodes differ'}. Give that one with --dataset.root, or start anew from "
            "these weights with --policy.path."
        )
    progress.dataset_signature = signature
    console.say(f"resuming after step {progress.step} of {config.steps}, from {start.checkpoint}")
    if progress.world_size != devices.world_size:
        console.say(f"the number of processes was {progress.world_size}, so the run will not be the same bit for bit")
    if progress.stream_layout != layout:
        console.warn(
            "the processes, workers or --dataset.buffer_size have changed, so the stream is dealt anew: in this pass, "
            "some frames will come twice and some not at all."
        )
        progress.stream_layout = layout
    schedule = config.schedule()
    if progress.steps != config.steps and schedule.type != "constant" and not schedule.num_decay_steps:
        console.warn(
            f"the {schedule.type} schedule now ends at step {config.steps}, not {progress.steps}, so the learning "
            "rate jumps."
        )
    return progress
