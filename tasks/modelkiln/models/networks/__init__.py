"""Declares the networks that several families share."""
