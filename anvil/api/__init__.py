"""The Klein routes, which are thin views of the lower layers."""
