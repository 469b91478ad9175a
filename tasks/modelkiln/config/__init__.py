"""Turns modelkiln.toml and the command line into validated, frozen settings."""
