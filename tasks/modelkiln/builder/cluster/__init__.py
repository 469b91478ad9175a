"""Runs steps on a Ray cluster. Ray itself is imported only in a worker."""
