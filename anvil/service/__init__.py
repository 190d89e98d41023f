"""The Twisted services: construction, listeners, reload and shutdown."""
