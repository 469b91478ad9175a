"""Makes and simplifies ONNX graphs, without reading a weight."""
