"""Measurement of tiers, and promotions based on the results."""
