"""The training loop, resuming and evaluation."""
