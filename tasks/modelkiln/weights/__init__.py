"""Describes each weight as an expression over stored tensors, and evaluates it into weights.pb."""
