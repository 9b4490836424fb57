# LoRA on a 70B chat model, on 2 hosts of 8 GPUs. The frozen weights are sharded in bf16.
#   deepspeed --hostfile configs/recipes/hostfile launch/sft.py --config configs/recipes/sft-70b-lora.yaml
output_dir: runs/sft-70b-lora
ds_config: zero3.json
model:
  path: meta-llama/Llama-3.1-70B-Instruct
  activation_checkpointing: full
lora: {rank: 16}
data:
  train: {path: "hf://HuggingFaceTB/smoltalk", config: all}
  held_out: 0.001
  seq_len: 4096
train:
  batch_size: 128
  max_steps: 2000
optim: {lr: 1.0e-4}
eval: {every: 200, max_batches: 4}
checkpoint: {every: 200}
