# A 405B model from scratch on 128 hosts of 8 GPUs, of which 512 hold each copy of the model.
#   sbatch --nodes 128 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-405b \
#     launch/pretrain.py --config configs/recipes/pretrain-405b.yaml
extends: pretrain-8b.yaml
output_dir: runs/pretrain-405b
model: {path: configs/recipes/architectures/llama-405b}
fsdp: {sharding: full, shard_size: null}
parallel: {context: 2, tensor: 8, pipeline: 32}
data:
  train: {config: default}
train:
  batch_size: 2048
  batch_ramp: {200: 128, 2000: 512}
  max_tokens: 1000B
optim:
  lr: 1.0e-3
  weight_decay: 0.008
  warmup: 4000
