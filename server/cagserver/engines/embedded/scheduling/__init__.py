"""Which tokens each step runs, and whose KV is kept."""
