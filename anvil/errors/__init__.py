"""The exceptions that are reported to API callers and to operators."""
