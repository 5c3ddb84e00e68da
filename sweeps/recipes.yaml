#!/usr/bin/env -S dit sweep
# From the paper's recipe to the fast one, an idea at a time: B/2 for 80 epochs, with unguided FID-50K every 20.
model:
  name: B/2
  classes: 1000

sample:
  count: 50_000
  steps: 250

trials:
  - name: 0 paper
    train: &paper {steps: 400_000, score_every: 100_000, snapshot_every: 100_000}
  - name: 1 flow matching
    model: &flow {objective: flow}
    train: *paper
  - name: 2 larger batch
    model: *flow
    train: &batch
      steps: 100_000
      score_every: 25_000
      snapshot_every: 25_000
      global_batch: 1024
      learning_rate: 2e-4
      betas: [0.9, 0.95]
      ema_decay: 0.9996
  - name: 3 logit-normal time
    model: *flow
    train: &times {<<: *batch, times: logit-normal}
  - name: 4 direction loss
    model: *flow
    train: &direction {<<: *times, direction_loss: true}
  - name: 5 SwiGLU
    model: &swiglu {<<: *flow, swiglu: true}
    train: *direction
  - name: 6 RMSNorm
    model: &rms {<<: *swiglu, rms_norm: true}
    train: *direction
  - name: 7 rotary positions
    model: &rotary {<<: *rms, rotary: true}
    train: *direction
  - name: 8 query-key norm
    model: &block {<<: *rotary, qk_norm: true}
    train: *direction
  - name: 9 token routing
    model: *block
    train: {<<: *direction, routing_share: 0.5, routing_until: 90_000}
