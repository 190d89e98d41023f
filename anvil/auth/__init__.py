"""Caller authentication and permissions: tokens, client keys and origin checks."""
