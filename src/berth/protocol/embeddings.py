"""The request for embeddings."""

from berth.protocol.requests import EmbeddingRequest

__all__ = ["EmbeddingRequest"]
