"""Corpus versions: the KV plan, and how a change to the documents goes live."""
