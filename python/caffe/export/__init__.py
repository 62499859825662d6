"""Export of a net as a PyTorch module or an ONNX file."""
