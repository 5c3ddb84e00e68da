# The paper's recipe and the fast one, each at its best rate from rates.yaml, with two seeds.
base: small.yaml
data: latents
train: {learning_rate: 4.5e-3}

trials:
  - {name: paper 0}
  - {name: paper 1, train: {seed: 1}}
  - name: fast 0
    model: &model {objective: flow, swiglu: true, rms_norm: true, qk_norm: true, rotary: true}
    train: &train
      betas: [0.9, 0.95]
      times: logit-normal
      direction_loss: true
      routing_share: 0.5
      routing_blocks: [1, 5]
      routing_until: 4050
  - {name: fast 1, model: *model, train: {<<: *train, seed: 1}}

evaluations:
  sample.step: [750, 1500, 3000, 4500]
