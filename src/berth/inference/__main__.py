"""Runs the engine process: `python -m berth.inference`."""

from berth.inference.entrypoints.server import main

if __name__ == "__main__":
    main()
