# Flow matching for PushT from the image and the agent's position, on two CPU cores. Set --dataset.root to the
# demonstrations.
steps: 7000
batch_size: 256
log_freq: 500
save_freq: 3500
eval_freq: 7000

env:
  type: pusht
eval:
  n_episodes: 100
  batch_size: 50

dataset:
  state_noise: 0.03
  # The goal is symmetric about the line x + y = 512.
  mirror:
    action: 512-x1, 512-x0
    observation.state: 512-x1, 512-x0
    observation.image: anti_diagonal

policy:
  type: flow
  vision_backbone: spatiogram  # The block, the goal and the agent each have one colour.
  spatial_softmax_num_keypoints: 16
  crop_shape: null  # A random crop would blur the block's position.
  camera_history: false
  hidden_dim: 256
  diffusion_step_embed_dim: 32
  fourier_bands: 3
  use_relative_actions: true
  normalize_each_step: true
  normalization_mapping: {VISUAL: IDENTITY, ACTION: MEAN_STD}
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
