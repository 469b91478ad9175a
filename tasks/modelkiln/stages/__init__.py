"""One module for each stage: what it reads, what it writes and what it is keyed on."""

STAGES = ("checkpoint", "trace", "export", "optimize", "compile")
