# GRPO on grade-school maths with an 8B chat model, on one host of 8 GPUs.
#   torchrun --nproc-per-node 8 launch/rl.py --config configs/recipes/grpo-8b.yaml
output_dir: runs/grpo-8b
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  activation_checkpointing: selective
data:
  train: {path: "hf://openai/gsm8k", config: main}
  held_out: 0.02
  seq_len: 512
  template:
    prompt: "{question}\nEnd your reply with #### and the final number."
train:
  batch_size: 128
  max_steps: 300
optim: {lr: 1.0e-6}
rl:
  algorithm: grpo
  group_size: 8
  max_new_tokens: 512
  kl: 0.01
  reward:
    - numeric_answer
    - {function: format, weight: 0.2}
