"""Presets: route a request to a trusted rung, verify the reply, and escalate transparently."""
