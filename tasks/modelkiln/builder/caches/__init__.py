"""Holds the team's cache of graphs and engines."""
