"""The built-in engine. It runs as its own process: `python -m berth.inference`."""
