# DiT-XL/2 on ImageNet at 512 px, as in the paper.
base: dit-xl2-256

encode:
  size: 512

train:
  steps: 3_000_000
