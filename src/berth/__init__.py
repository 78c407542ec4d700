"""Berth: a model server that fits itself to the hardware it finds."""
