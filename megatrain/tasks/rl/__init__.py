"""Online reinforcement learning: GRPO with its variants, and PPO."""
