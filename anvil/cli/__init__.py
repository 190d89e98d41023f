"""The `anvil` command: subcommands, and the options, clients and output that they share."""
