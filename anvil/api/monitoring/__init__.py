"""Routes for health, status, metrics and decision records."""
