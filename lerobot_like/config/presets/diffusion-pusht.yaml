# The published recipe: Diffusion Policy's defaults, from pixels. Set --dataset.root to the demonstrations.
# It needs a GPU.
steps: 200000
batch_size: 64
save_freq: 25000
eval_freq: 25000

env:
  type: pusht
eval:
  batch_size: 50
policy:
  type: diffusion
