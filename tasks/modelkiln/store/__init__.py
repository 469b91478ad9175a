"""Keeps files on disk, and keeps them whole."""
