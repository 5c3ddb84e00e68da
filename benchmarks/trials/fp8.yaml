# The first trial of recipes.yaml again in fp8, and both runs sampled in both precisions from the same seeds.
base: small.yaml
data: latents
train: {learning_rate: 4.5e-3}
runs: [recipes/paper-0]

trials:
  - {name: trained in fp8, train: {precision: fp8}}

evaluations:
  sample.precision: [bf16, fp8]
