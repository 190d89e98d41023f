"""The MCP and A2A protocols for media jobs."""
