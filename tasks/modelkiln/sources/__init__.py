"""Turns any source into a config and a tensor index for each part."""
