# A reward model from the same pairs and the same starting model as dpo.yaml.
extends: dpo.yaml
output_dir: runs/smollm2-reward
optim: {lr: 3e-5}
