"""Turns conversations, pairs and prompts into rows of tokens."""
