# A small ACT that learns peg insertion from pixels and joint positions, on two CPU cores.
steps: 12000
batch_size: 24
log_freq: 500
save_freq: 6000
eval_freq: 12000

env:
  type: aloha
  task: AlohaInsertion-v0
  observation_height: 96
  observation_width: 128
  render_quality: fast
  insertion_margin: 0.015  # A grasp from these pixels is off by a few millimetres, and would stop short of the pin.
record:
  n_episodes: 150
  max_episode_steps: 320  # The expert is done by step 290 of 400.
dataset:
  state_noise: 0.1  # Exact joints would give the objects' places away, and leave the keypoints little to learn from.
  image_transforms:
    enable: true
    shift: 2
    brightness: 0.0
    contrast: 0.0
    saturation: 0.0
    hue: 0.0
    crop: 0.0
eval:
  n_episodes: 100

policy:
  type: act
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
