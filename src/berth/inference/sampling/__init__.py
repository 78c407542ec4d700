"""Sampling, beam search, draft verification, stop conditions and streaming.

A `SearchStrategy` (`SamplingStrategy` or `BeamSearch`) decides which sequences continue. A
`DecodingPolicy` decides what one sequence may generate next, when it stops, and how it is scored.
The arithmetic on logits is the executor's.

Three types describe one sequence. The KV cache's `Sequence` holds its tokens and blocks, a
`Hypothesis` its output so far, and a `Branch` its next token. Plain sampling has one of each for
each completion. A `CompletionOutput` is the part of a hypothesis that the caller has not yet seen.
"""
