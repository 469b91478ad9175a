"""Holds the heavy code. Each module runs in a child process, where it takes a request and writes files."""
