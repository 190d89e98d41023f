"""Routes that require the operator's token."""
