"""Request parsing and translation that all dialects share."""
