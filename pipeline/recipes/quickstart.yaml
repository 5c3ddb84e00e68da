# A small DiT on 2,000 Fashion-MNIST images: the whole pipeline in a few minutes on two cores.
source: embedded:fashion-mnist

encode:
  size: 32
  shard_size: 500
  compile: false # on a GPU, compiling would take longer than the work

model:
  depth: 2
  width: 256
  heads: 4
  patch: 4 # the whole 4 x 4 latent as one token, which learns fastest at this size; larger images get more tokens
  classes: 10
  objective: flow
  swiglu: true
  rms_norm: true

train:
  steps: 1000
  global_batch: 256
  learning_rate: 4e-3
  warmup_steps: 50
  decay_steps: 1000
  final_learning_rate: 2e-5
  betas: [0.9, 0.95]
  ema_decay: 0.98 # about the last 50 steps; the paper's 0.9999 would average all of so short a run
  times: logit-normal
  direction_loss: true
  log_every: 100
  checkpoint_every: 500

sample:
  count: 500
  steps: 25
  guidance: 1.5
  guided_channels: 4
  labels: balanced
  compile: false

fid:
  features: dinov2-small
  reference_count: 500
