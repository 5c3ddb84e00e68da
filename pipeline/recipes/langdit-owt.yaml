# LangDiT (R7) under LangFlow's formulation on OpenWebText, with the paper's tokenizer and codebook radius.
# The size and the optimizer's settings are the defaults for text.
tokenize:
  tokenizer: Qwen/Qwen3-0.6B-Base
  validation_documents: 100_000

langdit:
  preset: R7
  vocabulary: 151_936
  radius_scale: 0.1

train:
  snapshot_every: 50_000

sample:
  protocol: langdit-128
