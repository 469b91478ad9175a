"""Reads the checkpoints that a training run saves."""
