"""Quality evaluation: running tasks, grading replies and reporting results."""
