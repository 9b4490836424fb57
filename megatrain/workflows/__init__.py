"""Stages in order, each from the result of the one before."""
