"""The parts of evidence collection that run inside the gateway."""
