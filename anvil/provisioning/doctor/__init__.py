"""The checks of `anvil doctor`, which report setup problems and their remedies."""
