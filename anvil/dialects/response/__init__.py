"""Response parsing and writing that all dialects share."""
