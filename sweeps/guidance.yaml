#!/usr/bin/env -S dit sweep
# The DiT paper's guidance scales and decoders, on the newest checkpoint of the run that jobs/train_xl2.sh trained.
runs: [dit-xl2-256]

sample:
  protocol: dit-guided

evaluations:
  - {sample.protocol: dit-unguided}
  - {sample.guidance: 1.25}
  - {sample.guidance: 1.5}
  - {sample.guidance: 1.375, sample.guided_channels: 4}
  - {sample.guidance: 1.5, sample.decoder: mse}
