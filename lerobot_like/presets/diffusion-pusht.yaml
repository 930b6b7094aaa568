# The published recipe: Diffusion Policy's defaults, from pixels. Give the demonstrations with --dataset.root.
# It wants a GPU.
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
