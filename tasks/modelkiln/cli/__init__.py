"""Holds all that faces doit: the tasks, the commands and the reporter."""
