#!/usr/bin/env -S dit sweep
# The scaling study in miniature, for two cores: two sizes by two patches, on the embedded Fashion-MNIST sample.
base: quickstart
ranks_per_node: 1

train:
  steps: 1200
  global_batch: 64
  learning_rate: 2e-3
  decay_steps: 1200
  log_every: 50
  score_every: 400
  compile: false

sample:
  count: 100

fid:
  reference_count: 200

trials:
  - {name: small/4, model: {depth: 1, width: 96, heads: 3, patch: 4}}
  - {name: small/2, model: {depth: 1, width: 96, heads: 3, patch: 2}}
  - {name: large/4, model: {depth: 4, width: 128, heads: 4, patch: 4}}
  - {name: large/2, model: {depth: 4, width: 128, heads: 4, patch: 2}}
