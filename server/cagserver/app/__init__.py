"""The service with no transport: start, stop, status and the estimate of what fits."""
