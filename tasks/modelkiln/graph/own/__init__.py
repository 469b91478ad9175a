"""Guards the tracing of a user's own module, whose code nobody has tested with an exporter."""
