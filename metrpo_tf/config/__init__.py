"""Gin files, presets, and settings from Python."""
