"""An engine inside the server's process, which reads a shared prefix once for the whole batch."""
