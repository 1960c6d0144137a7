"""What must last, in SQL. Unlike a cache, records are never deleted to repair a fault."""
