"""Quantizes graphs and weights, calibrates activations, and measures what that costs in accuracy."""
