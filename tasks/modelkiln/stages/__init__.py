"""Holds one function for each stage, which makes a step, and the plan that joins the steps into tasks."""

CHAIN = ("checkpoint", "trace", "export", "optimize", "compile")
CALIBRATE = "calibrate"
"""It comes before the export of an artifact whose activations are quantized."""
COMPARISONS = ("verify", "bench")
"""These compare one engine with PyTorch, and run only when asked."""
PRODUCTS = ("sample", "bundle")
"""These are made from a whole model, and run only when asked."""
STAGES = (*CHAIN, CALIBRATE, *COMPARISONS, *PRODUCTS)
