"""Berth's configuration: the options, the files that set them, and which source wins.

`settings` declares every option once. `options` derives each one's flag, environment variable,
file key and JSON Schema from that declaration. `serve_config.read_serve_config` is the entry
point: it reads the MODEL arguments, the environment and the command line into a `ServeConfig`.
"""
