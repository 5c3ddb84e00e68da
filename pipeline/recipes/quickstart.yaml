# A small DiT on 2,000 Fashion-MNIST images: the whole pipeline in a few minutes on two cores.
source: embedded:fashion-mnist

encode:
  size: 32
  shard_size: 500
  compile: false # on a GPU, compiling would take longer than the work

model:
  depth: 4
  width: 128
  heads: 4
  patch: 2
  classes: 10

train:
  steps: 6000
  global_batch: 64
  learning_rate: 2e-3
  decay_steps: 6000
  final_learning_rate: 2e-5
  ema_decay: 0.995 # at the paper's 0.9999 the average would still be half initial weights
  log_every: 500
  checkpoint_every: 2000

sample:
  count: 500
  guidance: 2
  guided_channels: 4
  labels: balanced
  compile: false

fid:
  features: dinov2-small
  reference_count: 500
