# Three learning rates for each recipe, for a sixth of the trial's steps.
base: small.yaml
data: latents
train: {steps: 750}

trials:
  - {name: paper 5e-4, train: {learning_rate: 5e-4}}
  - {name: paper 1.5e-3, train: {learning_rate: 1.5e-3}}
  - {name: paper 4.5e-3, train: {learning_rate: 4.5e-3}}
  - name: fast 5e-4
    model: &model {objective: flow, swiglu: true, rms_norm: true, qk_norm: true, rotary: true}
    train: &train
      learning_rate: 5e-4
      betas: [0.9, 0.95]
      times: logit-normal
      direction_loss: true
      routing_share: 0.5
      routing_blocks: [1, 5]
      routing_until: 600
  - {name: fast 1.5e-3, model: *model, train: {<<: *train, learning_rate: 1.5e-3}}
  - {name: fast 4.5e-3, model: *model, train: {<<: *train, learning_rate: 4.5e-3}}
