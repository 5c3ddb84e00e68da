# Three recipes, and the speedrun without each of its two main ideas, on Imagenette at 32 px, with two seeds.
# Each trial's steps give it 5 TFLOP of training arithmetic, with the teacher counted.
source: train
reference: val
data: latents

encode: {size: 32, crops: true, shard_size: 1000}
model: {depth: 8, width: 192, heads: 3, patch: 1}
train: {global_batch: 16, learning_rate: 1e-3, warmup_steps: 50, ema_ramp: true, log_every: 50, compile: false}
sample: {count: 200, steps: 25, labels: balanced, shard_size: 200, batch: 50, compile: false}
fid: {weights: stand-in.pth, reference_count: 500}

trials:
  - name: paper 0
    train: &paper {steps: 877}
  - {name: paper 1, train: {<<: *paper, seed: 1}}

  - name: fast 0
    model: &block {objective: flow, swiglu: true, rms_norm: true, qk_norm: true, rotary: true}
    train: &fast
      steps: 1123
      betas: [0.9, 0.95]
      times: logit-normal
      direction_loss: true
      routing_share: 0.5
      routing_blocks: [2, 6]
      routing_until: 1011
  - {name: fast 1, model: *block, train: {<<: *fast, seed: 1}}

  - name: speedrun 0
    model: &all {<<: *block, swiglu: false, value_residual: true, sprint: true, class_token: true}
    train: &speedrun
      steps: 302
      clip_norm: 1
      routing_share: 0.75
      teacher: facebook/dinov2-small
      alignment_depths: [2, 4, 6]
      projector_width: 384
  - {name: speedrun 1, model: *all, train: {<<: *speedrun, seed: 1}}

  - name: no SPRINT 0
    model: &whole {<<: *all, sprint: false}
    train: &dense {<<: *speedrun, steps: 255, routing_share: 0}
  - {name: no SPRINT 1, model: *whole, train: {<<: *dense, seed: 1}}

  - name: no teacher 0
    model: &untaught {<<: *all, class_token: false}
    train: &alone {steps: 1338, clip_norm: 1, routing_share: 0.75}
  - {name: no teacher 1, model: *untaught, train: {<<: *alone, seed: 1}}
