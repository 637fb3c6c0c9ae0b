"""Samples and tokens, and their rates."""
