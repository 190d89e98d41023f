"""Downloading models from Hugging Face, and converting them for llama.cpp."""
