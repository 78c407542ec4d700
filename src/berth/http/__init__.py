"""The HTTP server layer that the gateway and the built-in engine share."""
