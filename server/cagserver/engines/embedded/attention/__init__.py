"""A step's attention: from its spans to the passes that the kernels take."""
