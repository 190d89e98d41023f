"""Named ComfyUI workflows, run as durable jobs."""
