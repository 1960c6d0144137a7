"""Shared-prefix attention: Triton's kernels, the CPU's, and their plain twins."""
