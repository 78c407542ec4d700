"""Runs a model on PyTorch: on CUDA, ROCm, Intel XPU, Apple MPS, or a CPU."""
