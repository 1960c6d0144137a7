"""Engines turn token ids into text. They know nothing of tenants or documents."""
