"""Work beside requests: background tasks, their progress, and how they give way to traffic."""
