# A small ACT that learns cube transfer from pixels and joint positions in minutes, on two CPU cores.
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
  n_episodes: 100
dataset:
  state_noise: 0.05
  image_transforms:  # Only shifts and brightness, which cost a CPU very little.
    enable: true
    shift: 4
    brightness: 0.3
    contrast: 0.0
    saturation: 0.0
    hue: 0.0
    crop: 0.0
eval:
  n_episodes: 100

policy:
  type: act
  device: cpu  # So that its two processes also run on a machine with one GPU.
  vision_backbone: spatial_softmax
  pretrained_backbone_weights: null
  chunk_size: 50
  n_action_steps: 25
  dim_model: 64
  n_heads: 4
  dim_feedforward: 128
  n_encoder_layers: 2
  dropout: 0.0
  use_vae: false  # A scripted expert is deterministic, so there is no variation for a latent to encode.
  n_vae_encoder_layers: 1
  optimizer_lr: 3.0e-3
  optimizer_lr_backbone: 3.0e-3
optimizer:
  betas: [0.9, 0.98]
  grad_clip_norm: 1.0
scheduler:
  type: cosine
  num_warmup_steps: 200
