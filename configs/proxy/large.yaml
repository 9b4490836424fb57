# The big run: the proxy's best settings, with a wider model and more tokens.
#   megatrain pretrain --config configs/proxy/large.yaml
extends: ../../runs/proxy/rates/best.yaml
output_dir: runs/proxy/large
model.overrides: {hidden_size: 112, intermediate_size: 336, num_attention_heads: 7, num_key_value_heads: 7}
train.max_tokens: 241k
