#!/usr/bin/env -S dit sweep
# The baseline and LangDiT under both formulations. All four share GPT-2's tokenizer, so that they compare.
base: plaid-langdit-owt

train:
  steps: 250_000
  score_every: 50_000

trials:
  langdit.formulation: [langflow, plaid]
  langdit.preset: [R1, R7]

evaluations:
  sample.protocol: [langdit-128, langdit-1024]
