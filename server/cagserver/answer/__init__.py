"""The way of a request, from a question to its stream of events."""
