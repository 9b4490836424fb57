# GRPO on grade-school maths: a reward for the right number, and a smaller one for ending in "#### NUMBER".
#   torchrun --nproc-per-node 8 launch/rl.py --config configs/grpo.yaml
output_dir: runs/grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: "hf://openai/gsm8k", config: main}
  held_out: 0.02
  template:
    prompt: "{question}\nEnd your reply with #### and the final number."
train:
  batch_size: 32
  max_steps: 500
optim:
  lr: 3.0e-6
rl:
  algorithm: grpo
  group_size: 8
  max_new_tokens: 256
  reward:
    - numeric_answer
    - {function: format, weight: 0.2}
