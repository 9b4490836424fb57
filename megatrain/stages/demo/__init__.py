"""Demos that need no network: their data, their model and their closing sample."""
