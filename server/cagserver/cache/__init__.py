"""Answer caches. They save time: with all of them off, the answers are just as right."""
