# Four sizes at the proxy's best rate, with tokens in proportion, and the loss that they predict for large.yaml.
#   megatrain sweep configs/proxy/sizes.yaml
output_dir: runs/proxy/sizes
stage: pretrain
extends: ../../runs/proxy/rates/best.yaml

grid:
  size:
    - {train.max_tokens: 40k}
    - model.overrides: {hidden_size: 48, intermediate_size: 144, num_attention_heads: 3, num_key_value_heads: 3}
      train.max_tokens: 69k
    - model.overrides: {hidden_size: 64, intermediate_size: 192, num_attention_heads: 4, num_key_value_heads: 4}
      train.max_tokens: 103k
    - model.overrides: {hidden_size: 80, intermediate_size: 240, num_attention_heads: 5, num_key_value_heads: 5}
      train.max_tokens: 143k

predict: {parameters: 556k, tokens: 241k}
