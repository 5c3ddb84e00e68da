base: quickstart
extensions: [edm.py]

model: {objective: edm}
sample: {sampler: karras}

components:
  edm: {sigma_data: 1.0}
  karras: {rho: 7}
