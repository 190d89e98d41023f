"""The multiplexer, which starts and stops engines on demand and schedules their requests."""
