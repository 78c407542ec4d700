"""Embedding models. They have no KV cache and no decoding, so they bypass the scheduler."""
