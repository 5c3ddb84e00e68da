# The paper's recipe in bf16 and in fp8, each sampled in both precisions from the same seeds.
# The rate is a third of that in recipes.yaml, at which this seed diverged.
base: small.yaml
data: latents
train: {learning_rate: 1.5e-3}

trials:
  train.precision: [bf16, fp8]

evaluations:
  sample.precision: [bf16, fp8]
