# LangDiT's four transferable switches under Plaid's formulation, on OpenWebText.
tokenize:
  tokenizer: gpt2
  validation_documents: 100_000

langdit:
  preset: R7
  formulation: plaid

train:
  snapshot_every: 50_000

sample:
  protocol: langdit-128
