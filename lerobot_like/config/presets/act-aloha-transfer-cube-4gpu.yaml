# The published ACT, in bf16 at batch 128 on 4 GPUs. Not yet run: its batch, rate and steps are estimates.
# It is sized for GPUs of 40 GB, and keeps 18 GB of images on each. For insertion, add --env.task=AlohaInsertion-v0.
num_processes: 4
steps: 10000  # 1.6 times the published samples, as a larger batch gains less from each.
batch_size: 128
precision: bf16
log_freq: 100
save_freq: 2000
eval_freq: 2000

env:
  type: aloha
  task: AlohaTransferCube-v0
dataset:
  on_device: true

policy:
  type: act
  device: cuda
optimizer:
  lr: 4.0e-5  # The published rate, times the square root of 128 / 8.
scheduler:
  num_warmup_steps: 500
