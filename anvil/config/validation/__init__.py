"""The rules that involve more than one config key."""
