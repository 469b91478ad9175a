"""Reads the headers of weights files."""
