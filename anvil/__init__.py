"""One endpoint between coding harnesses and the models on your own hardware."""

__version__ = "0.1.0"
