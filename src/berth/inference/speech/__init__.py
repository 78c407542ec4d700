"""Whisper's transcription algorithm: 30-second windows, temperature fallback and timestamps."""
