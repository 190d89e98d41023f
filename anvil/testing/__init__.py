"""Fake engines on real sockets, for testing anvil and other programs."""
