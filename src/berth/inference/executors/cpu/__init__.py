"""The CPU executor: NumPy arrays and the C kernels."""
