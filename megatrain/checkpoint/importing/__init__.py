"""Turning other trainers' checkpoints into ours."""
