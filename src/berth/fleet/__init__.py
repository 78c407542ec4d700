"""Replicas as running processes."""
