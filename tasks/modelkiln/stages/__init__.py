"""One module for each stage: what it reads, what it writes and what it is keyed on."""

CHAIN = ("checkpoint", "trace", "export", "optimize", "compile")
TRIALS = ("verify", "bench")
"""Of one engine, and only when asked."""
PRODUCTS = ("sample", "bundle")
"""Of a whole model, and only when asked."""
STAGES = (*CHAIN, *TRIALS, *PRODUCTS)
