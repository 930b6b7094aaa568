# A small ACT that learns the cube transfer from pixels and joints in minutes, on two CPU cores.
num_processes: 2
steps: 5000
batch_size: 24
log_freq: 250
save_freq: 2500
eval_freq: 5000

env:
  type: aloha
  task: AlohaTransferCube-v0
  observation_height: 96
  observation_width: 128
  render_quality: fast
record:
  n_episodes: 150
eval:
  n_episodes: 100

policy:
  type: act
  device: cpu  # So that its two processes also run on a machine with one GPU.
  vision_backbone: light
  pretrained_backbone_weights: null
  n_action_steps: 50
  dim_model: 64
  n_heads: 4
  dim_feedforward: 128
  n_encoder_layers: 1
  dropout: 0.0
  use_vae: false  # A scripted expert has only one style.
  n_vae_encoder_layers: 1
  optimizer_lr: 3.0e-3
  optimizer_lr_backbone: 3.0e-3
optimizer:
  betas: [0.9, 0.98]
  grad_clip_norm: 1.0
scheduler:
  type: cosine
  num_warmup_steps: 200
