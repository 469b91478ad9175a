"""Holds the small helpers that every subject uses."""
