"""Sampling, beam search, speculation, stop conditions and streaming.

A `SearchStrategy` (`Sampler` or `BeamSearch`) decides which sequences continue. A `DecodingPolicy`
decides what one sequence may generate next, when it stops, and how it is scored. The arithmetic
on logits is the executor's.
"""
