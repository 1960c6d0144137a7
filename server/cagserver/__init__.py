"""Serve a folder of documents as an OpenAI-compatible endpoint, from a warm KV cache."""

__version__ = "0.3.0"
