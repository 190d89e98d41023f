"""A frozen class for each config table."""
