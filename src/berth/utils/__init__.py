"""Helpers that any package may import: files, validation, terminal text and units."""
