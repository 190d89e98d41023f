"""The pipeline from an alias to one engine's response. It never chooses a model."""
