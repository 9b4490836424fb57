"""Attention and the fused loss, on packed tokens."""
