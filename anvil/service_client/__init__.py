"""The HTTP client with which the CLI calls a running service."""
