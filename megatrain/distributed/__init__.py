"""Ranks, and how they agree."""
