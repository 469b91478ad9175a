"""Decides which steps are stale and runs them. It knows no stage."""
