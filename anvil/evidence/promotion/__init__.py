"""Proposing, applying and rolling back promotions."""
