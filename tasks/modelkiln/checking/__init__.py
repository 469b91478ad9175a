"""Compares graphs and engines with what they were made from."""
