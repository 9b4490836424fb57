"""Train language models on DeepSpeed ZeRO or PyTorch FSDP, and resume anywhere."""
