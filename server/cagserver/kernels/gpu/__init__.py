"""Kernels for NVIDIA cards."""
