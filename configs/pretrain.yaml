# SmolLM2-135M's architecture from scratch. Give the text with --data.train.
output_dir: runs/smollm2-pretrain
model:
  path: HuggingFaceTB/SmolLM2-135M
  from_scratch: true
data:
  train: corpus/*.jsonl.zst
  held_out: 0.001
  seq_len: 2048
train: {batch_size: 256, max_tokens: 3B}
optim: {lr: 2e-3, schedule: wsd, warmup: 2%, decay: 20%}
checkpoint: {every: 30 min}
eval: {every: 5%, max_batches: 4}
