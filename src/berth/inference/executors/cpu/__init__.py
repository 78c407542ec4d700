"""The CPU executor, which runs on NumPy arrays and the C kernels in `csrc/`."""
