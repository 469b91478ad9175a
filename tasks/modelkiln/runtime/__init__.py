"""Runs what was built."""
