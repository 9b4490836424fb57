"""Ways to run a model on many ranks: DeepSpeed ZeRO and PyTorch FSDP."""
