#!/usr/bin/env -S dit sweep
# Can more sampling steps make up for a smaller model? FID-10K of the runs that scaling.yaml trained.
runs: [scaling]

sample:
  protocol: dit-sampling-compute
  step: 400_000

evaluations:
  sample.steps: [16, 32, 64, 128, 256, 1000]
