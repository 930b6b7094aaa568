# The published recipe: ACT's defaults, on 50 scripted demonstrations at 480x640. It needs a GPU.
steps: 100000
batch_size: 8

env:
  type: aloha
  task: AlohaTransferCube-v0
policy:
  type: act
