"""Generating a config or a deployment for a machine and its models, and diagnosing them."""
