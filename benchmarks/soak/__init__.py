"""The soak test: mixed traffic through a real gateway, with injected engine and client failures."""
