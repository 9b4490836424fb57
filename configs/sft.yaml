# SmolLM2-135M on GSM8K's rows of `question` and `answer`. The base model has no chat template, so it gets ChatML.
output_dir: runs/smollm2-sft
model:
  path: HuggingFaceTB/SmolLM2-135M
data:
  train: gsm8k_train.jsonl
  fields: {prompt: question, completion: answer}
  held_out: 0.01
  seq_len: 1024
train: {batch_size: 8, epochs: 1}
optim: {lr: 3e-4}
eval: {every: 10%}
