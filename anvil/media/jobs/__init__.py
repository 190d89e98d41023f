"""Media jobs: their states, storage and execution."""
