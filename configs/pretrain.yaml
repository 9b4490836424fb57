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
optim: # The recipe of docs/optimizers.md.
  name: muon
  base_width: 256
  base_depth: 12
  betas: [0.7, 0.95]
  lr: 6e-3
  weight_decay: 0.03
  schedule: wsd
  warmup: 100
  decay: 60%
checkpoint: {every: 30 min}
eval: {every: 5%, max_batches: 4}
