"""OpenAI Responses, without stored state."""
