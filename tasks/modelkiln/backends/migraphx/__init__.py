"""Compiles and runs AMD's programs."""
