"""Executors run a model's operations on one kind of device."""
