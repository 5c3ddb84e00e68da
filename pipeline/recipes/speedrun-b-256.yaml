# B/1 on ImageNet at 256 px for 80 epochs, after SR-DiT: better latents, SPRINT and a DINOv2 teacher.
# docs/speedrun.md says where each setting is from.
encode:
  size: 256
  vae: REPA-E/e2e-invae-hf # 32 channels at a stride of 16
  crops: true

model:
  name: B/2
  patch: 1
  classes: 1000
  objective: flow
  rms_norm: true
  qk_norm: true
  rotary: true
  value_residual: true
  sprint: true
  class_token: true

train:
  steps: 400_000
  global_batch: 256
  clip_norm: 1
  routing_share: 0.75
  teacher: facebook/dinov2-base
  alignment_depths: [2, 4, 6]
  snapshot_every: 100_000

sample:
  protocol: sr-dit
