"""Holds one module for each command. `cli/words.py` lists them."""
