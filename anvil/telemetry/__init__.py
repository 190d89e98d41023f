"""Decision records and metrics."""
