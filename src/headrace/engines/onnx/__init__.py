"""What an ONNX model tells without an engine."""
