# A small LangDiT on three children's books: the whole text pipeline in a few minutes on two cores.
source: embedded:prose

tokenize:
  tokenizer: embedded:prose-bpe # 2,048 tokens; with GPT-2's 50,257 the logits would be nearly all the work

langdit:
  preset: R7
  depth: 3
  width: 128
  heads: 4
  length: 32
  dropout: 0
  narrow_condition_width: 32
  shortcut_warmup: 100

train:
  steps: 3000
  global_batch: 32
  learning_rate: 2e-3
  warmup_steps: 100
  decay_steps: 3000
  final_learning_rate: 1e-4
  log_every: 250
  checkpoint_every: 1000
  validation_batches: 4
  compile: false

sample:
  count: 128
  compile: false

genppl:
  scorer: gpt2
