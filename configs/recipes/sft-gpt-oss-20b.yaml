# All weights of gpt-oss-20b on 2 hosts of 8 GPUs. OpenAI's own files are in MXFP4, so this takes a copy in bf16.
#   sbatch --nodes 2 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh runs/sft-gpt-oss-20b \
#     launch/sft.py --config configs/recipes/sft-gpt-oss-20b.yaml
output_dir: runs/sft-gpt-oss-20b
model:
  path: unsloth/gpt-oss-20b-BF16
  activation_checkpointing: full
parallel: {expert: 8}
moe: {balance: none}
data:
  train: {path: "hf://HuggingFaceTB/smoltalk", config: all}
  held_out: 0.001
  seq_len: 8192
train:
  batch_size: 128
  max_steps: 2000
optim: {lr: 1.0e-5}
eval: {every: 200, max_batches: 4}
checkpoint: {every: 200}
