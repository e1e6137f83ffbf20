"""Saving, exporting and loading policies as SavedModel or LiteRT files."""
