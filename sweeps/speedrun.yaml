#!/usr/bin/env -S dit sweep
# From flow matching to speedrun-b-256, an idea at a time, with unguided FID-50K every 20 epochs.
# Trials share their shards, so all have the recipe's autoencoder. To see its effect at the same 256 tokens, add
# --encode.vae stabilityai/sd-vae-ft-ema --model.patch 2 --out runs/speedrun-sd
base: speedrun-b-256

train:
  score_every: 100_000

trials:
  - name: 0 flow matching
    model: &plain
      {rms_norm: false, qk_norm: false, rotary: false, value_residual: false, sprint: false, class_token: false, time_shift: 1}
    train: {teacher: null, routing_share: 0}
  - name: 1 alignment
    model: *plain
    train: &dense {alignment_depths: [4], routing_share: 0}
  - name: 2 class token
    model: &token {<<: *plain, class_token: true}
    train: *dense
  - name: 3 SPRINT
    model: &sprint {<<: *token, sprint: true}
    train: &sparse {alignment_depths: [2]}
  - name: 4 newer block
    model: &block {<<: *sprint, rms_norm: true, qk_norm: true, rotary: true}
    train: *sparse
  - name: 5 value residual
    model: {<<: *block, value_residual: true}
    train: *sparse
  - name: 6 time shift
    train: *sparse
  - name: 7 three depths
