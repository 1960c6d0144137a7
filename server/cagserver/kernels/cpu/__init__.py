"""Kernels for x86 processors, written in Python and compiled by LLVM when first used."""
