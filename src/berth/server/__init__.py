"""Connects the gateway to a model manager, and runs the two until the server stops."""
