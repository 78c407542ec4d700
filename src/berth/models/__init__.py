"""Model architectures for the built-in engine, declared without tensors.

A model describes its layers with the specs in `layers`, and its forward pass with the calls in
`operations`. An executor loads the weights that the specs name, and does the arithmetic. Each
family has one module here, and one line in `registry`.
"""
