# SmolLM2-135M-Instruct on rows of `prompt`, `chosen` and `rejected`.
output_dir: runs/smollm2-dpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: gsm8k_pairs.jsonl
  held_out: 0.05
  seq_len: 1024
train: {batch_size: 16, epochs: 1}
optim: {lr: 1e-6}
dpo: {beta: 0.1}
eval: {every: 25%}
