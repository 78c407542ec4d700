"""The adapter for the built-in engine, `berth.inference`, which runs as a child process."""
