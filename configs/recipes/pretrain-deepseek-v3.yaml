# DeepSeek-V3 from scratch on 128 hosts of 8 GPUs, with its multi-token prediction.
#   sbatch --nodes 128 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/pretrain-deepseek-v3 \
#     launch/pretrain.py --config configs/recipes/pretrain-deepseek-v3.yaml
extends: pretrain-135m.yaml
output_dir: runs/pretrain-deepseek-v3
model:
  path: configs/recipes/architectures/deepseek-v3
  tokenizer: deepseek-ai/DeepSeek-V3
  activation_checkpointing: full
parallel: {expert: 8, pipeline: 16} # Between hosts, the tokens' all-to-all would outlast the experts.
moe: {balance: bias}
mtp: {layers: 1, weight: 0.3}
data:
  train: {path: "hf://HuggingFaceFW/fineweb-edu"}
  seq_len: 4096
train:
  batch_size: 8192
  max_tokens: 1000B
optim:
  lr: 2.0e-3
  weight_decay: 0.01
  warmup: 2000
eval: {every: 1000}
checkpoint: {every: 60 min, permanent_every: 200B tokens}
