# The 8B model on rows of 256k tokens, on 8 hosts of 8 GPUs, of which 16 share each row.
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-8b-256k \
#     launch/pretrain.py --config configs/recipes/pretrain-8b-256k.yaml --model.path runs/pretrain-8b
extends: pretrain-8b.yaml
output_dir: runs/pretrain-8b-256k
model:
  overrides:
    max_position_embeddings: 262144
    rope_parameters: {rope_type: default, rope_theta: 3.2e+7}
fsdp: {sharding: full, shard_size: null}
parallel: {context: 16}
data: {seq_len: 262144}
train:
  batch_size: 16
  max_tokens: 10B
optim:
  lr: 1.5e-4
  warmup: 100
eval: {every: 200}
