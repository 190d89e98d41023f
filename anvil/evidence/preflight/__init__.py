"""Correctness checks that qualify a tier for promotion."""
