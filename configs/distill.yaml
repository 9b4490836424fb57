# A two-layer student of SmolLM2-135M-Instruct, on rows of `question` and `answer`.
output_dir: runs/smollm2-student
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  overrides: {num_hidden_layers: 2}
distill:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: gsm8k_train.jsonl
  fields: {prompt: question, completion: answer}
  held_out: 0.01
  seq_len: 1024
train: {batch_size: 16, epochs: 1}
optim: {lr: 5e-4}
eval: {every: 25%}
