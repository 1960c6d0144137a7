"""A client's JSON Schema is checked here before the native code of either engine sees it."""
