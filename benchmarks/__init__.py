"""Benchmarks of anvil, compared with other gateways where those have the same feature."""
