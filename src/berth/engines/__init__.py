"""An adapter for each engine: what it can run, how it starts, how it is spoken to."""
