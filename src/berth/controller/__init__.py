"""The control plane: which models are loaded, their replicas, and the engine processes."""
