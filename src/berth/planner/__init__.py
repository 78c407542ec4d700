"""Pure functions from hardware, a model's shape and settings to a plan."""
