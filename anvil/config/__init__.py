"""Loading, validation and editing of the TOML config file, and its frozen value classes."""
