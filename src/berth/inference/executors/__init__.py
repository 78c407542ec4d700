"""Executors run a model on one kind of device, by implementing `berth.models.operations`.

Each one records the model's forward pass once, and replays it for every batch. They know nothing
of any model family: `loader` reads whatever weights the model's specs name.
"""
