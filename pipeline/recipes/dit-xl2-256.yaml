# DiT-XL/2 on ImageNet at 256 px, as in the paper. Its optimizer settings are the defaults.
encode:
  size: 256

model:
  name: XL/2
  classes: 1000

train:
  steps: 7_000_000
  global_batch: 256
  snapshot_every: 100_000

sample:
  protocol: dit-guided
