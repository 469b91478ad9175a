"""The team's cache of graphs and engines."""
