"""Rows for people to check: as text, and in figures."""
