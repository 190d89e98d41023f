"""OpenAI Chat Completions, and the older Completions."""
