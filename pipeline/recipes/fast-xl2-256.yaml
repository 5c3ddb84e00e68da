# DiT-XL/2 on ImageNet at 256 px with flow matching, a newer block and token routing, for 80 epochs.
# docs/fast-recipe.md says where each setting is from.
encode:
  size: 256

model:
  name: XL/2
  classes: 1000
  objective: flow
  swiglu: true
  rms_norm: true
  qk_norm: true
  rotary: true

train:
  steps: 100_000
  global_batch: 1024
  learning_rate: 2e-4
  betas: [0.9, 0.95]
  ema_decay: 0.9996 # the paper's 0.9999, for four times the batch
  times: logit-normal
  direction_loss: true
  routing_share: 0.5
  routing_until: 90_000 # the EMA then has four of its time constants to follow the dense network
  checkpoint_every: 2500
  snapshot_every: 25_000

sample:
  count: 50_000
  steps: 250
  guidance: 1.5
  guidance_interval: [0.3, 1]
  guided_channels: 4
