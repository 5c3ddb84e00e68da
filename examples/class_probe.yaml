base: quickstart
extensions: [class_probe.py]

train:
  auxiliary_losses: [probe]

components:
  probe: {block: 0, weight: 1.0}
