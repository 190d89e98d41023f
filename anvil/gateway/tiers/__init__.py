"""Tier state that outlives a request: health, metadata, queues and slots."""
