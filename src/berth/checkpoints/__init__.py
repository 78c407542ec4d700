"""Finding models and reading their shapes, without loading weights."""
