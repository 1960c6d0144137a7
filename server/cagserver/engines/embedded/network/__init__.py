"""A model's forward pass."""
