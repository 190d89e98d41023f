"""Probing one engine, parsing its metadata, and relaying one request to it."""
