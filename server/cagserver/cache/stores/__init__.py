"""Where cached records live: SQLite for one server, Redis for several."""
