# The best learning rate of a tiny model at two lengths: offline, on a CPU, in a few minutes.
#   megatrain sweep configs/sweep.yaml
output_dir: runs/sweep
stage: pretrain
demo_assets: true

shared:
  model.path: runs/demo-assets/model
  model.overrides: {num_hidden_layers: 2}
  data: {train: runs/demo-assets/text.jsonl, eval: runs/demo-assets/text_eval.jsonl, seq_len: 128}
  train.batch_size: 8
  # Under wsd, the longer run branches from the shorter one.
  optim: {schedule: wsd, warmup: 5, decay: 20%}
  checkpoint.keep: 1

grid:
  optim.lr: [0.001, 0.003, 0.009, 0.027]
  train.max_steps: [30, 60]
