"""Checkpoint files as lazy tensors."""
