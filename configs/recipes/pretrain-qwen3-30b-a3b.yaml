# Qwen3-30B-A3B from scratch on 8 hosts of 8 GPUs. Each host shares out the experts among its GPUs.
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-qwen3-30b-a3b \
#     launch/pretrain.py --config configs/recipes/pretrain-qwen3-30b-a3b.yaml
extends: pretrain-135m.yaml
output_dir: runs/pretrain-qwen3-30b-a3b
model:
  path: configs/recipes/architectures/qwen3-30b-a3b
  tokenizer: Qwen/Qwen3-30B-A3B
  activation_checkpointing: full
parallel: {expert: 8}
moe: {balance: batch, loss_weight: 0.01, z_loss: 1.0e-3}
data:
  train: {path: "hf://HuggingFaceFW/fineweb-edu", config: sample-350BT}
  seq_len: 4096
train:
  batch_size: 1024
  max_tokens: 300B
optim:
  lr: 2.0e-3
  weight_decay: 0.015
  warmup: 2000
eval: {every: 1000}
checkpoint: {every: 60 min, permanent_every: 50B tokens}
