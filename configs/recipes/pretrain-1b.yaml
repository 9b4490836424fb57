# A 1B model from scratch on one host of 8 GPUs. It fits each GPU whole, so nothing is sharded but the optimizer.
#   deepspeed launch/pretrain.py --config configs/recipes/pretrain-1b.yaml
extends: pretrain-135m.yaml
output_dir: runs/pretrain-1b
ds_config: zero1.json
model:
  path: configs/recipes/architectures/llama-1b
data:
  train: {path: "hf://HuggingFaceFW/fineweb-edu", config: sample-100BT}
  seq_len: 4096
train:
  batch_size: 256
  max_tokens: 25B
optim:
  lr: 4.0e-3
  weight_decay: 0.02
  warmup: 1000
