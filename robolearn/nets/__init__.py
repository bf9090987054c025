"""The networks, as torch modules, and their export to ONNX."""
