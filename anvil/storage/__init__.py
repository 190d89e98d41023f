"""Atomic, versioned and rotating files, replicated tables, and disk I/O off the reactor thread."""
