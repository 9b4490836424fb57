# LoRA on a 4-bit 70B chat model, on two 48 GB GPUs.
#   torchrun --nproc-per-node 2 launch/sft.py --config configs/recipes/sft-70b-qlora.yaml
output_dir: runs/sft-70b-qlora
model:
  path: meta-llama/Llama-3.1-70B-Instruct
  quantize: nf4
  activation_checkpointing: full
lora: {rank: 16}
data:
  train: {path: "hf://HuggingFaceTB/smoltalk", config: all}
  held_out: 0.001
  seq_len: 4096
train:
  batch_size: 16
  max_steps: 1000
optim: {lr: 1.0e-4}
eval: {every: 200, max_batches: 4}
checkpoint: {every: 100}
