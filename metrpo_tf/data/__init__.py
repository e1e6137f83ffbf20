"""Real transitions: on-device replay buffers and data-quality checks."""
