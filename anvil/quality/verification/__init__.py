"""Pure checks of a reply. Each returns the reason that it is certainly invalid, or None."""
