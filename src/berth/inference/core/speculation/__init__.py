"""Speculative decoding: guessing a sequence's next tokens, so that one step can verify several.

A `Proposer` makes the guesses. The `Speculator` decides which proposer to ask and for how many
tokens. `SpeculativeStrategy` verifies them, in a way that never changes the output.
"""
