"""Bytes to Markdown, one module a format. Only short text files are read in the server itself."""
