"""Model diagnostics, log inspection and learning curves."""
