# A small Diffusion Policy for PushT from keypoints, on two CPU cores. Give the demonstrations with --dataset.root.
steps: 15000
batch_size: 64
log_freq: 1000
save_freq: 5000
eval_freq: 15000

env:
  type: pusht
  obs_type: environment_state_agent_pos
eval:
  n_episodes: 100
  batch_size: 25

policy:
  type: diffusion
  down_dims: [64, 128]
  diffusion_step_embed_dim: 64
  noise_scheduler_type: DDIM
  num_inference_steps: 10
  optimizer_lr: 2.0e-3
ema:
  decay: 0.995
