"""Records a module's calls of torch functions as an ONNX graph."""
