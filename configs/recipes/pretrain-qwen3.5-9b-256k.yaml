# Qwen3.5-9B on rows of 256k tokens, on 8 hosts of 8 GPUs, of which 16 share each row.
# Install flash-linear-attention and causal-conv1d, or the recurrent layers run in plain PyTorch.
#   sbatch --nodes 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-qwen3.5-9b-256k \
#     launch/pretrain.py --config configs/recipes/pretrain-qwen3.5-9b-256k.yaml --model.path Qwen/Qwen3.5-9B-Base
extends: pretrain-8b.yaml
output_dir: runs/pretrain-qwen3.5-9b-256k
model:
  path: configs/recipes/architectures/qwen3.5-9b
  tokenizer: Qwen/Qwen3.5-9B-Base
  activation_checkpointing: full
parallel: {context: 16}
data: {seq_len: 262144}
train:
  batch_size: 16
  max_tokens: 10B
optim: # For a model that was trained without µP.
  name: adamw
  base_width: null
  base_depth: null
  betas: [0.9, 0.95]
  weight_decay: 0.1
  decay: 20%
  lr: 2.0e-5
  warmup: 100
eval: {every: 200}
