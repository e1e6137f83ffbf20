"""Run directories, checkpoints and format migrations."""
