#!/usr/bin/env -S dit sweep
# The DiT paper's four ways to condition a block, each as XL/2.
base: dit-xl2-256

train:
  steps: 400_000
  score_every: 50_000

sample:
  protocol: dit-scaling

trials:
  model.conditioning: [in-context, cross-attention, adaln, adaln-zero]
