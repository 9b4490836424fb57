# From nothing to a tiny model that does sums: offline, on a CPU, in a few minutes.
#   megatrain run configs/pipeline.yaml
output_dir: runs/pipeline
demo_assets: true

shared:
  device: cpu
  data.seq_len: 128
  train.batch_size: 32
  log.every: 20
  eval.every: 100
  checkpoint: {every: 100, keep: 1}

stages:
  - stage: tokenizer
    data.train: [runs/demo-assets/text.jsonl, runs/demo-assets/sums.jsonl]
    vocab_size: 1024

  - stage: pretrain
    ranks: 2
    ds_config: zero3.json
    model.path: runs/demo-assets/model # only its architecture is used
    data: {train: runs/demo-assets/text.jsonl, eval: runs/demo-assets/text_eval.jsonl}
    train: {batch_size: 16, max_steps: 150}
    optim: {name: muon, base_width: 256, betas: [0.7, 0.95], lr: 0.016, schedule: linear, warmup: 2%}
    log.prompts: [Return the]

  - stage: sft
    engine: fsdp
    data: {train: runs/demo-assets/sums.jsonl, eval: runs/demo-assets/sums_eval.jsonl}
    train.max_steps: 300
    optim.lr: 2.0e-3
    log.prompts: ["What is 7 + 5?"]

  - stage: dpo
    ds_config: zero2.json
    data: {train: runs/demo-assets/pairs.jsonl, eval: runs/demo-assets/pairs_eval.jsonl}
    train.max_steps: 40
    optim.lr: 1.0e-4
    dpo.sft_weight: 1.0

  # A reward model is a side branch: the policy goes on from dpo.
  - stage: reward
    engine: fsdp
    data: {train: runs/demo-assets/pairs.jsonl, eval: runs/demo-assets/pairs_eval.jsonl}
    train.max_steps: 60
    optim.lr: 5.0e-4

  - stage: rl
    engine: fsdp
    data: {train: runs/demo-assets/sums.jsonl, eval: runs/demo-assets/sums_eval.jsonl}
    train: {batch_size: 16, max_steps: 40}
    optim.lr: 1.0e-4
    rl:
      max_new_tokens: 12
      reward: [numeric_answer, {model: "stage:reward", name: learned, weight: 0.02}]
    log.prompts: ["What is 7 + 5?", "What is 13 + 6?"]
