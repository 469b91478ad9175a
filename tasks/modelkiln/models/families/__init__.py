"""Holds one module for each family, with its `FAMILY`. The registry finds them by itself."""
