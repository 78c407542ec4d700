"""Whisper's own rules: windows, searches, fallback and timestamps."""
