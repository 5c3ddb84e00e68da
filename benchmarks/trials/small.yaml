# What the small trials share. They run in the folder that `python -m benchmarks.fashion_mnist` filled.
source: train
reference: test

encode: {size: 64, shard_size: 1000}
model: {depth: 6, width: 128, heads: 4, patch: 1, classes: 10}
train: {steps: 4500, global_batch: 32, ema_decay: 0.99, warmup_steps: 100, log_every: 50, snapshot_every: 750, compile: true}
sample: {count: 300, steps: 50, labels: balanced, shard_size: 300, batch: 50}
fid: {features: dinov2-small, reference_count: 600}
