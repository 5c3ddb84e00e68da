# The fast recipe for DiT-B/2.
base: fast-xl2-256

model:
  name: B/2
