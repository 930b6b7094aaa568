# A small ACT that learns peg insertion from joint positions and object poses, on two CPU cores.
steps: 12000
batch_size: 32
log_freq: 500
save_freq: 6000
eval_freq: 12000

env:
  type: aloha
  task: AlohaInsertion-v0
  obs_type: environment_state_agent_pos
record:
  n_episodes: 200
eval:
  n_episodes: 100

policy:
  type: act
  n_action_steps: 50
  dim_model: 64
  n_heads: 4
  dim_feedforward: 128
  n_encoder_layers: 1
  dropout: 0.0
  use_vae: false  # A scripted expert is deterministic, so there is no variation for a latent to encode.
  n_vae_encoder_layers: 1
  optimizer_lr: 3.0e-3
optimizer:
  betas: [0.9, 0.98]
  grad_clip_norm: 1.0
scheduler:
  type: cosine
  num_warmup_steps: 200
