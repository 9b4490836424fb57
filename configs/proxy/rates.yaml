# The best learning rate of a small proxy. docs/big-run.md goes on from here.
#   megatrain sweep configs/proxy/rates.yaml
output_dir: runs/proxy/rates
stage: pretrain
demo_assets: true

shared:
  model:
    path: runs/demo-assets/model
    overrides: {hidden_size: 32, intermediate_size: 96, num_attention_heads: 2, num_key_value_heads: 2, head_dim: 16, num_hidden_layers: 2}
  data: {train: runs/demo-assets/text.jsonl, eval: runs/demo-assets/text_eval.jsonl, seq_len: 128}
  train: {batch_size: 8, max_tokens: 40k}
  optim: {name: muon, base_width: 32, base_depth: 2, betas: [0.7, 0.95], schedule: wsd, warmup: 2, decay: 60%}

grid:
  optim.lr: [0.008, 0.016, 0.032, 0.064]
