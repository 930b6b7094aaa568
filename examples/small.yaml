# The tutorial's run: a small ACT, trained for seconds. It shows how runs behave, and learns little.
steps: 40
batch_size: 16
log_freq: 10
save_freq: 20
eval_freq: 0

env:
  type: aloha
  task: AlohaTransferCube-v0
  observation_height: 48
  observation_width: 64
  render_quality: fast
dataset:
  root: outputs/tutorial/data
policy:
  type: act
  vision_backbone: light
  pretrained_backbone_weights: null
  dim_model: 64
  n_heads: 4
  dim_feedforward: 128
  n_encoder_layers: 1
  n_vae_encoder_layers: 1
  dropout: 0.0  # Dropout masks are the only thing here that would depend on the number of processes.
optimizer:
  lr: 1.0e-3
