"""Traces a module by writing an ONNX node for each torch call."""
