"""The CPU and accelerators that this process may use, and the options that choose among them.

An `inventory.Inventory` comes from `discovery.discover` for this machine, or from
`hardware_file.load_hardware` for a described one. `selectors` applies `--device` to it, and
`masks` writes the environment that limits an engine to its devices.
"""
