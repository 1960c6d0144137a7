"""A model's files, and what they say of it without being loaded."""
