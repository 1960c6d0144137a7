"""Bytes to Markdown, one module a format. Only `text` and `markdown` run in the server itself."""
