"""A step's attention, on the kernels or on plain matrix products."""
