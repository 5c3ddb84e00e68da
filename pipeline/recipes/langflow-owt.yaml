# The released LangFlow baseline (R1) on OpenWebText.
tokenize:
  tokenizer: gpt2
  validation_documents: 100_000

langdit:
  preset: R1
  radius_scale: 1
  packing: wrapped

train:
  snapshot_every: 50_000

sample:
  protocol: langdit-128
