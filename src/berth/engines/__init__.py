"""The inference engines that Berth can run.

`base` defines the interface, `registry` holds an adapter for each engine, and `discovery` finds
their installations. Every other package here has all that is specific to one engine.
"""
