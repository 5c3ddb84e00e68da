#!/usr/bin/env -S dit sweep
# LangDiT's six switches, turned on one after another. R1 and R7 train on for longer.
base: langdit-owt

train:
  steps: 50_000
  score_every: 10_000

trials:
  - {name: R1, langdit.preset: R1, train.steps: 180_000}
  - {langdit.preset: R2}
  - {langdit.preset: R3}
  - {langdit.preset: R4}
  - {langdit.preset: R5}
  - {langdit.preset: R6}
  - {name: R7, langdit.preset: R7, train.steps: 180_000}

evaluations:
  - {sample.protocol: langdit-128}
  - {sample.protocol: langdit-1024, sample.step: 170_000} # only for the trials that get there
