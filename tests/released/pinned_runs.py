"""Short seeded runs whose results no later change may move. It uses the commands alone, so any release can run it.

python tests/released/pinned_runs.py     in a folder that has the released dataset as `dataset`
"""

import sys

ALOHA = (
    "--env.type=aloha --env.task=AlohaTransferCube-v0 --env.observation_height=24 --env.observation_width=32 "
    "--env.render_quality=fast"
)
SHORT_EVAL = "--eval.n_episodes=2 --eval.n_videos=0 --eval.max_episode_steps=10"
ACT = (
    "--policy.type=act --policy.vision_backbone=light --policy.pretrained_backbone_weights=null --policy.dim_model=8 "
    "--policy.n_heads=2 --policy.dim_feedforward=16 --policy.n_encoder_layers=1 --policy.n_vae_encoder_layers=1 "
    "--policy.latent_dim=4 --policy.chunk_size=8 --policy.n_action_steps=8"
)
DIFFUSION = (
    "--policy.type=diffusion --policy.vision_backbone=light --policy.crop_shape=[20,28] --policy.down_dims=[8,12] "
    "--policy.spatial_softmax_num_keypoints=4 --policy.n_groups=2 --policy.diffusion_step_embed_dim=8 "
    "--policy.horizon=8 --policy.n_action_steps=4 --policy.num_inference_steps=3 --policy.scheduler_warmup_steps=2 "
    "--scheduler.num_decay_steps=8"
)
TDMPC = (
    "--policy.type=tdmpc --policy.image_encoder_hidden_dim=4 --policy.state_encoder_hidden_dim=8 --policy.latent_dim=6 "
    "--policy.mlp_dim=16 --policy.q_ensemble_size=3 --policy.horizon=3 --policy.cem_iterations=2 "
    "--policy.n_gaussian_samples=12 --policy.n_pi_samples=3 --policy.n_elites=4"
)
PENDULUM = (
    "--env.type=gym --env.task=Pendulum-v1 --env.episode_length=12 --online.n_random_episodes=3 "
    "--online.steps_between_rollouts=3 --online.action_noise=0.1"
)
EVERY_RUN = "--policy.device=cpu --steps=8 --batch_size=6 --log_freq=1 --optimizer.lr=3e-3"
DATA = "--dataset.root=dataset"

# Their loss curves are stored, and the released archive holds the first half of each.
PINNED = {
    "act": f"{ACT} {DATA} {ALOHA} {SHORT_EVAL} --policy.dropout=0.1 --dataset.image_transforms.enable=true "
    "--dataset.eval_split=0.3 --max_eval_samples=8",
    "diffusion": f"{DIFFUSION} {DATA} {ALOHA} {SHORT_EVAL} --ema.decay=0.7",
    "tdmpc": f"{TDMPC} {DATA} {ALOHA} {SHORT_EVAL}",
    "tdmpc-online": f"{TDMPC} {PENDULUM} {SHORT_EVAL}",
}
# Other paths, which `benchmarks.same_bits` also compares.
MORE = {
    "resnet": f"{ACT} {DATA} --policy.vision_backbone=resnet18 --policy.temporal_ensemble_coeff=0.01 "
    f"--policy.n_action_steps=1 --policy.dim_model=256 --policy.dim_feedforward=1024 {ALOHA} {SHORT_EVAL}",
    "ddim": f"{DIFFUSION} {DATA} --policy.vision_backbone=resnet18 --policy.noise_scheduler_type=DDIM "
    "--policy.prediction_type=sample --policy.do_mask_loss_for_padding=true --policy.down_dims=[256,512] "
    "--dataset.eval_split=0.3 --max_eval_samples=8 --dataset.use_imagenet_stats=false",
    "streamed": f"{ACT} {DATA} --dataset.streaming=true --num_workers=2 --dataset.buffer_size=16",
    "resized": f"{ACT} {DATA} --dataset.resize=[16,20] --dataset.on_device=true --micro_batch_size=4 "
    "--dataset.image_transforms.enable=true --policy.normalization_mapping.ACTION=QUANTILES --precision=bf16",
    "mixed": f"{TDMPC} {DATA} {ALOHA} {SHORT_EVAL} --env.episode_length=6 --online.enable=true "
    "--online.offline_steps=2 --online.steps_between_rollouts=3",
    "recorded": f"{ACT} {ALOHA} {SHORT_EVAL} --record.n_episodes=1 --eval.n_videos=1 --keep_last=1 --eval_freq=3",
    "fine-tuned": f"--policy.path=act {DATA} {ALOHA} {SHORT_EVAL} --env.render_quality=stock",
    "ddp": f"{ACT} {DATA} --num_processes=2 --policy.dropout=0.1",
    "fsdp": f"{TDMPC} {DATA} --num_processes=2 --backend.type=fsdp",
}


def train_flags(name):
    return [*EVERY_RUN.split(), *(PINNED | MORE)[name].split(), f"--output_dir={name}"]


def main():
    from lerobot_like.scripts.cli import main as run

    commands = [["train", *train_flags(name)] for name in PINNED | MORE]
    for name in "act", "diffusion", "tdmpc-online":
        commands.append(["eval", f"--policy.path={name}", *SHORT_EVAL.split(), f"--output_dir={name}-eval"])
    commands += [["export", f"--policy.path={name}", f"--output_dir={name}-export"] for name in ("resnet", "ddim")]
    commands += [[verb, DATA, f"--output_dir={verb}"] for verb in ("inspect", "convert")]
    commands += [["record", *ALOHA.split(), "--n_episodes=1", "--output_dir=record"]]
    return next(filter(None, map(run, commands)), 0)


if __name__ == "__main__":
    sys.exit(main())
