"""All that only a CUDA card can run. `attention` and `rowwise` need Triton."""
