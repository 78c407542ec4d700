"""Choosing tokens: sampling, beam search, stop rules and what may be streamed."""
