#!/usr/bin/env -S dit sweep
# The DiT paper's scaling study: twelve models, with FID-50K as they train.
base: dit-xl2-256

train:
  steps: 400_000
  score_every: 50_000

sample:
  protocol: dit-scaling

trials:
  model.name: [S/8, S/4, S/2, B/8, B/4, B/2, L/8, L/4, L/2, XL/8, XL/4, XL/2]
