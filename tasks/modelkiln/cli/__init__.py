"""Holds all that faces doit: the tasks, the commands and the reporter."""

import gc

# Importing is most of a build with nothing to do, and makes no garbage to look for.
gc.set_threshold(100_000)
