"""The heavy code. Each module runs in a child process: a request in, files out."""
