"""Texts to vectors. There is no cache and no decoding, so it has a loop of its own."""
