# A 70B model on rows of 64k tokens, on 64 hosts of 8 GPUs, of which 32 share each row.
#   sbatch --nodes 64 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-70b-64k \
#     launch/pretrain.py --config configs/recipes/pretrain-70b-64k.yaml --model.path TRAINED_MODEL
extends: pretrain-8b.yaml
output_dir: runs/pretrain-70b-64k
model:
  path: configs/recipes/architectures/llama-70b
  overrides:
    max_position_embeddings: 65536
    rope_parameters: {rope_type: default, rope_theta: 8.0e+6}
fsdp: {sharding: full, shard_size: null}
parallel: {context: 8, tensor: 4}
data: {seq_len: 65536}
train:
  batch_size: 32
  max_tokens: 20B
optim: # For a model that was trained without µP.
  name: adamw
  base_width: null
  base_depth: null
  betas: [0.9, 0.95]
  weight_decay: 0.1
  decay: 20%
  lr: 1.0e-5
  warmup: 100
eval: {every: 200}
