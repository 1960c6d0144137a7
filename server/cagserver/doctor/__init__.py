"""Checks of this machine: the real server, the kernels and the card's limits."""
