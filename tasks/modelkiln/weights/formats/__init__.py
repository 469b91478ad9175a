"""Reads the headers of weights files, and gives the weights that their quantized tensors stand for."""
