"""The PyTorch executor, for CUDA, ROCm, Intel XPU, Apple MPS or a CPU."""
