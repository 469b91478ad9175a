"""Compiles for ONNX Runtime's CPU provider, and runs the result."""
