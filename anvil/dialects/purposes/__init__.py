"""Embeddings, rerank and audio requests."""
