# An 8B model from scratch on 8 hosts of 8 GPUs: sharded within each host, replicated across them.
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-8b \
#     launch/pretrain.py --config configs/recipes/pretrain-8b.yaml
extends: pretrain-135m.yaml
output_dir: runs/pretrain-8b
model:
  path: configs/recipes/architectures/llama-8b
  tokenizer: meta-llama/Llama-3.1-8B
  activation_checkpointing: selective
fsdp: {sharding: hybrid, shard_size: 8}
data:
  train: {path: "hf://HuggingFaceFW/fineweb-edu", config: sample-350BT}
  seq_len: 8192
train:
  batch_size: 512
  max_tokens: 300B
  z_loss: 1.0e-4
optim:
  lr: 2.0e-3
  weight_decay: 0.015
  warmup: 2000
eval: {every: 1000}
checkpoint: {every: 60 min, permanent_every: 50B tokens}
