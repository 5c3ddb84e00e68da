# The speedrun recipe for XL/1.
base: speedrun-b-256

model:
  name: XL/2
  patch: 1
