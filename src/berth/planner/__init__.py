"""The planner: decides which engine and devices run each model, and explains why.

It is pure. It reads no file, runs no program and knows the engines only through the adapters
that it is given, so it can plan for hardware that is only described. Start at `planning.py`.
"""
