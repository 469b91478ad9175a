"""Reads sources from the Hugging Face hub."""
