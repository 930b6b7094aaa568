# Flow matching for PushT from keypoints, on two CPU cores. Set --dataset.root to the demonstrations.
steps: 7000
batch_size: 256
log_freq: 1000
save_freq: 3500
eval_freq: 7000

env:
  type: pusht
  obs_type: environment_state_agent_pos
eval:
  n_episodes: 100
  batch_size: 100

dataset:
  # About 3 pixels each.
  state_noise: 0.03
  environment_state_noise: 0.04
  # The goal is symmetric about the line x + y = 512. The mirror swaps the T's left and right corners.
  mirror:
    action: 512-x1, 512-x0
    observation.state: 512-x1, 512-x0
    observation.environment_state: >-
      512-x3, 512-x2, 512-x1, 512-x0, 512-x7, 512-x6, 512-x5, 512-x4,
      512-x11, 512-x10, 512-x9, 512-x8, 512-x15, 512-x14, 512-x13, 512-x12

policy:
  type: flow
  hidden_dim: 256
  diffusion_step_embed_dim: 32
  fourier_bands: 3
  use_point_offsets: true
  use_relative_actions: true
  normalize_each_step: true
  normalization_mapping: {ACTION: MEAN_STD}
  # The demonstrations stop in mid-push, short of the goal. Keep those frames, and do not learn to stop there.
  drop_n_last_frames: 0
  do_mask_loss_for_padding: true
  loss_decay: 0.9
  n_action_steps: 3
  action_stride: 2  # Twice the demonstrators' pace leaves time for more corrections.
  noise_scale: 0.3
  optimizer_lr: 2.0e-3
  optimizer_weight_decay: 1.0e-2
  scheduler_warmup_steps: 200
ema:
  decay: 0.995
