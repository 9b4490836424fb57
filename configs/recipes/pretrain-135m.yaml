# A 135M model from scratch on one GPU, for 20 tokens a parameter.
#   python launch/pretrain.py --config configs/recipes/pretrain-135m.yaml
output_dir: runs/pretrain-135m
model:
  path: configs/recipes/architectures/llama-135m
  tokenizer: HuggingFaceTB/SmolLM2-135M
data:
  train: {path: "hf://HuggingFaceFW/fineweb-edu", config: sample-10BT}
  held_out: 0.001
  seq_len: 2048
train:
  batch_size: 256
  max_tokens: 2.7B
optim: # The recipe of docs/optimizers.md. A longer run takes a lower rate, and less decay.
  name: muon
  base_width: 256
  base_depth: 12
  betas: [0.7, 0.95]
  lr: 6.0e-3
  weight_decay: 0.03
  schedule: wsd
  warmup: 100
  decay: 60%
eval: {every: 500, max_batches: 2}
checkpoint: {every: 30 min}
