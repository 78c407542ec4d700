"""Continuous batching and the paged KV cache. It holds no tensors: the executor owns the memory."""
