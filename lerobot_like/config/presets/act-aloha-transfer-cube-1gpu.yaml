# The published ACT, in bf16 at batch 32 on one GPU. Not yet run: its batch, rate and steps are estimates.
# It is sized for a GPU of 40 GB, and keeps 18 GB of images there. For insertion, add --env.task=AlohaInsertion-v0.
steps: 25000  # The published 800,000 samples.
batch_size: 32
precision: bf16
log_freq: 100
save_freq: 5000
eval_freq: 5000

env:
  type: aloha
  task: AlohaTransferCube-v0
dataset:
  on_device: true

policy:
  type: act
  device: cuda
optimizer:
  lr: 2.0e-5  # The published rate, times the square root of 32 / 8.
scheduler:
  num_warmup_steps: 500
