"""Compiles and runs NVIDIA's plans."""
