# The published ACT, in bf16 at batch 256 on 8 GPUs. Not yet run: its batch, rate and steps are estimates.
# It is sized for GPUs of 40 GB, and keeps 18 GB of images on each. For insertion, add --env.task=AlohaInsertion-v0.
num_processes: 8
steps: 6000  # 1.9 times the published samples, as a larger batch gains less from each.
batch_size: 256
precision: bf16
log_freq: 100
save_freq: 1500
eval_freq: 1500

env:
  type: aloha
  task: AlohaTransferCube-v0
dataset:
  on_device: true

policy:
  type: act
  device: cuda
optimizer:
  lr: 5.7e-5  # The published rate, times the square root of 256 / 8.
scheduler:
  num_warmup_steps: 500
